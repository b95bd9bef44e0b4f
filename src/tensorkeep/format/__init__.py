"""What docs/format.md describes: the tree, the index, data files, codecs, records, notes and pointers."""
