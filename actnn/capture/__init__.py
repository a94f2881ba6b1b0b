"""From a model to its blocks, and from a block to its graph."""
