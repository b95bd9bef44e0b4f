"""One resume, from the choice of a checkpoint to the live objects."""
