"""Whether a filter's errors are what it says they are."""
