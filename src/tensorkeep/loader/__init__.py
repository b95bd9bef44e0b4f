"""`ResumableLoader`, and the three ways in which it makes a pass over the data repeatable.

A pass is one iteration over the loader, which is one epoch. `indexed.py` handles map-style data sets, `streamed.py`
iterable ones, and `replayed.py` loaders that have their own `__iter__`. `accelerate.py` adapts the first of these to
Accelerate's loaders. `backlog.py` keeps the saved position behind the batches that a prefetcher holds.
`fingerprint.py` checks a replay, and `epochs.py` notices a `break`.
"""
