"""Accounts for what a step keeps. Knows no operator."""
