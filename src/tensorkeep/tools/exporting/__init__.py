"""`export`, and the formats that it writes."""
