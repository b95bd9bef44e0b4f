"""Source names, `Checkpoint` and `load`."""
