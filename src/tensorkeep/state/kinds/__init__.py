"""A file for each kind of live object, with its capture and its restore. `kind.py` says what a kind provides."""
