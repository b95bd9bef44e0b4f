"""Source names, `Checkpoint`, `load` and `follow`."""
