"""From a stored value into live objects. `walk.py` makes a `Plan`, and nothing changes until that is carried out."""
