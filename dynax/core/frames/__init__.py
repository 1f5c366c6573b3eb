"""pandas in and out.

`stamps` and `unevenness` import pandas, so the others import them only once they have been
handed a pandas object.
"""
