"""Accelerate: track everything that an `Accelerator` has prepared."""

from tensorkeep.integrations.accelerate.prepared import track_accelerator

__all__ = ["track_accelerator"]
