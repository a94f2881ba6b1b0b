"""Pickled models of version 1 name `revive` here."""

from actnn.entry_points import revive

__all__ = ["revive"]
