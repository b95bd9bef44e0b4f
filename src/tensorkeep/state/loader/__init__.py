"""`ResumableLoader`, and the three ways in which it makes a pass repeatable."""
