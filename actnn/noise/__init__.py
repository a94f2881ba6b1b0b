"""Measures each packed tensor's sensitivity, and the gradient's own variance."""
