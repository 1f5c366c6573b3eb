"""Saving models and filter states, in files that hold numbers and names but no code."""
