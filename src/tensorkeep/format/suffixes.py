"""The endings by which people know checkpoint files."""

SAFETENSORS = ".safetensors"
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar")
"""Whoever sees one of these expects `torch.load` to read the file."""
CHECKPOINT_SUFFIXES = (*TORCH_SUFFIXES, SAFETENSORS)
"""A file with one of these is a checkpoint."""
GENERIC_TORCH_SUFFIXES = (".bin", ".tar")
"""Files from `torch.save` often have these, but so do many others."""
WRITTEN_TORCH_SUFFIXES = (*TORCH_SUFFIXES, *GENERIC_TORCH_SUFFIXES)
"""An output with one of these names is written as a `torch.save` file."""
POSSIBLE_SUFFIXES = (*CHECKPOINT_SUFFIXES, *GENERIC_TORCH_SUFFIXES, ".npz")
"""A file with one of these may be a checkpoint."""
