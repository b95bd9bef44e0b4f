"""The phases of a save, and the team of ranks that goes through them."""
