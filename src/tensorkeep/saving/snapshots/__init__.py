"""The copy of the state that a background save writes from."""
