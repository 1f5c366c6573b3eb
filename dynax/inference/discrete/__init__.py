"""Exact inference on finitely many states: one forward-backward for every such model.

A `Trellis` is a model and a series, reduced to what the algorithm reads. `passes` runs it with
scaled probabilities (`scaled`), which is fast and keeps a bound on all that underflow may have
lost. Where that bound is not negligible, the answer comes from logarithms instead
(`unscaled`). `tries` picks the layout; `logarithms` has the passes that can be differentiated.
"""
