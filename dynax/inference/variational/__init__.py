"""Structured variational inference: independent chains stand in for a posterior that ties them."""
