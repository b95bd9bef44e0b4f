"""Data files, the index and its tree, hashing and parallel IO."""
