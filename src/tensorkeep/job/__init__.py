"""What one start of a script shares between its resume and its saves."""
