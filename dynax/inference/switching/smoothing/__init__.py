"""Smoothers that run back over a collapsing filter's Gaussians, a pair of regimes at a time."""
