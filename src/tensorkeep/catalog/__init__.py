"""Records, notes, commit, borrowing, retention and sweep."""
