"""Live objects to and from values."""
