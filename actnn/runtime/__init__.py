"""Runs a block's two functions, chooses widths, and keeps a step within its budget."""
