"""The endings by which people know checkpoint files."""

SAFETENSORS = ".safetensors"
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar")
"""Whoever sees one of these expects `torch.load` to read the file."""
CHECKPOINT_SUFFIXES = (*TORCH_SUFFIXES, SAFETENSORS)
"""A file with one of these is a checkpoint."""
GENERIC_TORCH_SUFFIXES = (".bin", ".tar")
"""Files from `torch.save` often have these, but so do many others."""
POSSIBLE_SUFFIXES = (*CHECKPOINT_SUFFIXES, *GENERIC_TORCH_SUFFIXES, ".npz")
"""A file with one of these may be a checkpoint."""
