"""See through the wrapper that Lightning Fabric's `setup_dataloaders` puts around a `DataLoader`.

It only sets the sampler's epoch and moves batches to a device. So the loader inside resumes as any other does.
"""

import copy
from typing import Any


def without_fabric(loader: Any) -> Any:
    """The loader inside Fabric's wrapper. Anything else is returned as it is."""
    is_wrapper = any(cls.__name__ == "_FabricDataLoader" for cls in type(loader).__mro__)
    return getattr(loader, "_dataloader", loader) if is_wrapper else loader


def moved_by_fabric(wrapper: Any, batch: Any) -> Any:
    """The batch as the wrapper would yield it. A copy of the wrapper does the moving, so Fabric is never imported."""
    around_batch = copy.copy(wrapper)
    around_batch._dataloader = [batch]
    return next(iter(around_batch))
