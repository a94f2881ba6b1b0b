"""Tensors to a few bits and back. Knows nothing of autograd."""
