"""Work on finished checkpoints: export, average, import and compare."""
