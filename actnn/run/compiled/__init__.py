"""`torch.compile`: the same rules and planner, traced into the compiled forward and backward."""
