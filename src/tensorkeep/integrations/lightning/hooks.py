"""Tell a plugin which Trainer it serves.

Lightning never does, and has no hook at all before it looks for `ckpt_path="last"`. So two of its methods are wrapped
when the first plugin is made. They are as before for a Trainer without one.
"""

import functools
from collections.abc import Callable
from typing import Any

from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.lightning.checkpointing import Checkpointing
from tensorkeep.integrations.lightning.packages import find_all

_SERVED_BY_PLUGIN = find_all("strategies.SingleDeviceStrategy") + find_all("strategies.DDPStrategy")
_DEEPSPEED = find_all("strategies.DeepSpeedStrategy")


@functools.cache
def install_hooks() -> None:
    for strategy in find_all("strategies.Strategy"):
        strategy.connect = _attaching_first(strategy.connect)
    for connector in find_all("trainer.connectors.checkpoint_connector._CheckpointConnector"):
        connector._select_ckpt_path = _recovering_first(connector._select_ckpt_path)


def _attaching_first(connect: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(connect)
    def wrapped(strategy: Any, model: Any) -> None:
        checkpointing = _checkpointing_of(strategy)
        if checkpointing and model._trainer is not None:
            checkpointing.attach(model._trainer)
        connect(strategy, model)

    return wrapped


def _recovering_first(select: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(select)
    def wrapped(connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        checkpointing = _checkpointing_of(connector.trainer.strategy)
        wanted = ckpt_path or connector.trainer.ckpt_path
        if checkpointing and wanted:
            checkpointing.recover(connector.trainer, wants_last=wanted == "last")
        return select(connector, state_fn, ckpt_path, *args, **kwargs)

    return wrapped


def _checkpointing_of(strategy: Any) -> Checkpointing | None:
    """Raises for a plugin beside a strategy that would save past it without a word."""
    of_plugin = getattr(strategy._checkpoint_io, "_tensorkeep", None)
    if of_plugin and (not isinstance(strategy, _SERVED_BY_PLUGIN) or isinstance(strategy, _DEEPSPEED)):
        raise CheckpointError(
            f"TensorkeepCheckpointIO does not support {type(strategy).__name__}, only one device and DDP. For "
            "ModelParallelStrategy and FSDPStrategy, leave the plugin out and use with_tensorkeep(Strategy)."
        )
    return of_plugin or getattr(strategy, "_tensorkeep", None)
