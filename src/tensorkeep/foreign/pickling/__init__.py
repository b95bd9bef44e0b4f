"""Read a pickle without running it: `parse` makes inert nodes, and `unpickle` builds those that are allowed."""
