"""Python values and tensors to and from the tree."""
