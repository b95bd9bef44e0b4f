"""Mend a run's damaged or missing files from runs that hold the same bytes."""
