"""The checkpoints of a run: list, choose, commit, annotate, prune and sweep."""
