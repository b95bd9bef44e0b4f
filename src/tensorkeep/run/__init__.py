"""`Run` and what works behind it."""
