"""The native libraries: their source, their build and their loader."""
