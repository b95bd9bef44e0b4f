"""Runs as a person looks at them: `Sweep`, the table of its runs, and charts of their curves."""
