"""The command line, with its commands grouped by what they do."""
