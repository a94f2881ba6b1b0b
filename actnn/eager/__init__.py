"""The path for all that is not traced. It decides each operator alone, by the same rules."""
