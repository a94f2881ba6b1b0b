"""Where scripts for the 2021 ActNN library find its DataLoader."""

from actnn.compat.dataloader import DataLoader

__all__ = ["DataLoader"]
