"""A stand-in for `torch.distributed.checkpoint`, and a reader for torch's own `load`."""

from tensorkeep.integrations.dcp.loading import Reader, load
from tensorkeep.integrations.dcp.saving import async_save, save

__all__ = ["Reader", "async_save", "load", "save"]
