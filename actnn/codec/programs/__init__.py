"""Programs: all that is done to the elements of a value, in one pass and one launch."""
