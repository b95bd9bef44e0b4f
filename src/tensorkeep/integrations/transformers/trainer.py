"""Make a trainer class save into a run.

The class's own methods go on running. The mixin stands before them, and `StorageHooks` between them and `Trainer`.
"""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import transformers

from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.transformers.hooks import OVERRIDDEN, StorageHooks
from tensorkeep.integrations.transformers.output_dir import OutputDir, checked_options
from tensorkeep.run.options import DEFAULT_SIGNALS

TrainerClass = TypeVar("TrainerClass", bound=type)


class TensorkeepMixin:
    """Put it before a `Trainer` class: `class Mine(TensorkeepMixin, Seq2SeqTrainer)`.

    The trainer then also takes `run_options`, a dict of what `with_tensorkeep` takes.
    """

    _run_options: Mapping[str, Any] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        """Put `StorageHooks` last among the bases, so that it comes just before `Trainer`."""
        super().__init_subclass__(**options)
        if issubclass(cls, transformers.Trainer) and not issubclass(cls, StorageHooks):
            cls.__bases__ = (*(base for base in cls.__bases__ if base is not transformers.Trainer), StorageHooks)

    def __init__(self, *arguments: Any, run_options: Mapping[str, Any] | None = None, **options: Any) -> None:
        stock = transformers.Trainer if isinstance(self, transformers.Trainer) else type(self)
        lacking = [name for name in OVERRIDDEN if not hasattr(stock, name)]
        if lacking:
            raise CheckpointError(
                f"Transformers {transformers.__version__} has no Trainer.{lacking[0]}. Use one from 5.20.2 to 5.27."
            )
        chosen = {"store_frozen": True, **self._run_options, **(run_options or {})}
        store_frozen = chosen.pop("store_frozen")
        checked = checked_options(chosen)
        super().__init__(*arguments, **options)
        self._store = OutputDir(self, checked, store_frozen=store_frozen)
        # As an attribute it comes before the methods of all classes, so the run gets whatever any of them writes.
        self._save_checkpoint = self._store.save

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        with self._store.training(resume_from_checkpoint) as folder:
            return super().train(folder, *arguments, **options)  # type: ignore[misc]


class TensorkeepTrainer(TensorkeepMixin, transformers.Trainer):
    """`transformers.Trainer`, with background saves, frozen weights stored once, and fallback past damage."""


def with_tensorkeep(trainer_class: TrainerClass, *, store_frozen: bool = False, **run_options: Any) -> TrainerClass:
    """A subclass of any trainer class that saves into a run, and saves and exits on a signal.

    Of a PEFT model's base it stores only fingerprints, unless `store_frozen` is set. The other options are `Run`'s.

        Trainer = with_tensorkeep(SFTTrainer, mirror="s3://bucket/sft")
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise TypeError(f"with_tensorkeep takes a subclass of transformers.Trainer, not {trainer_class!r}.")
    options = {"signals": DEFAULT_SIGNALS, **run_options}
    checked_options(options)
    bases = (trainer_class,) if issubclass(trainer_class, TensorkeepMixin) else (TensorkeepMixin, trainer_class)
    namespace = {"_run_options": options | {"store_frozen": store_frozen}, "__module__": trainer_class.__module__}
    return cast(TrainerClass, type(trainer_class.__name__, bases, namespace))
