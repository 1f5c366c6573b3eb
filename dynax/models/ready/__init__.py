"""Ready-made linear-Gaussian models, which add up with `+`.

Every parameter is a keyword. `None` is learned from a default start, a wrapper such as
`dx.positive(10.0)` is learned from its value, and a plain number is held fixed.
"""
