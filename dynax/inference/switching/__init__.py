"""Approximate inference in switching models, whose exact posterior has K^T components."""
