"""Lightning: a checkpoint plugin, a callback for exact resumes, and a way to load a module."""

from tensorkeep.integrations.lightning.exact_resume import ExactResume
from tensorkeep.integrations.lightning.loading import load_from_checkpoint
from tensorkeep.integrations.lightning.plugin import TensorkeepCheckpointIO

__all__ = ["ExactResume", "TensorkeepCheckpointIO", "load_from_checkpoint"]
