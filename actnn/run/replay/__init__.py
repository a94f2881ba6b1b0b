"""Computes values again in backward, by replaying the kernels that made them."""
