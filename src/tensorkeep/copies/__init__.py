"""A run in several places: copying, the mirror, recovery from it, and repair."""
