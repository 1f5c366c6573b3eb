"""What a model is: parameters and distributions, no algorithms."""
