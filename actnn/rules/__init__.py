"""What backward may read lossily, and how such a value is packed or computed again."""
