"""The verbs: checking input, precision and choosing the method."""
