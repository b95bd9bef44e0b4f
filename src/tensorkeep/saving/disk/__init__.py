"""Whether the disk has room for the saves that are to come."""
