"""Expectation-maximisation (Dempster, Laird and Rubin 1977).

`loop` is the one EM loop. It knows only a `Family`, whose E-step turns a model and a series
into statistics and a log-likelihood, and whose M-step turns statistics into a model. To add
a kind of model, write its `Family` and list it in `families`.
"""
