"""What users hold: `Run`, and the loop with its signals."""
