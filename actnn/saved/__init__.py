"""What the autograd graph holds for backward, and how backward reads it."""
