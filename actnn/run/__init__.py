"""Follows a forward pass along its tape, and carries out the plan."""
