"""Live objects, such as modules and optimizers: from them to a draft, and from a checkpoint back into them.

`capture.py` walks the objects for a save, and `restore/` for a resume or a load. Both leave each live object to its
kind, which they find in `registry.py`.
"""
