"""Amortised variational learning (Krishnan, Shalit and Sontag 2017).

For any distribution q of the path, the mean of `log p(x, y) - log q(x)` over its draws is
a lower bound on the log-likelihood, which it reaches when q is the posterior. The posterior
of a Markov model has the form

    p(x[t] | x[t-1], y) ∝ p(x[t] | x[t-1]) p(y[t:] | x[t])

so q takes that form too. The first factor is the model's own transition. The second is a
Gaussian stand-in, from a network that reads the data backwards and is shared by all series.
The model and the network climb the bound together.
"""
