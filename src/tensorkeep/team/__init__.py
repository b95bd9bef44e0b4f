"""The ranks that save or resume together, and how they talk."""
