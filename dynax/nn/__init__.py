"""State-space layers for deep sequence models."""

from dynax.nn.deep_markov import DeepMarkov
from dynax.nn.layer import SequenceLayer
from dynax.nn.mamba import Mamba
from dynax.nn.s4d import S4D
from dynax.nn.stack import Stack

__all__ = ["S4D", "DeepMarkov", "Mamba", "SequenceLayer", "Stack"]
