"""Readers of other tools' files and folders. None of them runs or imports what a file names."""
