"""Models whose matrices or functions are chosen at each step by a hidden Markov chain."""
