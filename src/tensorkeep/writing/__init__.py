"""From a draft to a commit. `Writer.write` is the place to start."""
