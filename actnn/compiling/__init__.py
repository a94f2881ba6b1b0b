"""`torch.compile`: the same rules and store, traced into the compiled forward and backward."""
