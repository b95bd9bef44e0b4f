"""The ways in which other tools arrange checkpoints in a folder, a file for each. `survey.py` tries them in turn."""
