"""Where scripts for the 2021 ActNN library find its layers."""

from actnn.compat.layers import *  # noqa: F403
