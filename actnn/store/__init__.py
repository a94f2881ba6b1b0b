"""What is kept for backward: one entry per value, packed or derived."""
