"""Inference methods, one subpackage per family."""
