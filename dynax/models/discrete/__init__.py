"""Models whose hidden state takes finitely many values."""
