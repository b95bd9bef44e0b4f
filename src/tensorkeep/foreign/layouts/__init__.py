"""Folders of several checkpoints, as hand-written savers leave them."""
