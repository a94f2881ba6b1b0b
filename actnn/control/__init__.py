"""Accounts for what a step keeps, measures its noise and chooses its widths. Knows no operator."""
