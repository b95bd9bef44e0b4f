"""Hash, read and write blocks in parallel, and say which are damaged."""
