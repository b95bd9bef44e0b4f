"""The trainer classes of a process under `tensorkeep wrap`."""

import contextlib
import datetime
import functools
import json
import os
from pathlib import Path
from typing import Any

import msgspec

from tensorkeep.integrations.kit import WRAPPING_VARIABLE, Wrapping
from tensorkeep.integrations.transformers.trainer import TensorkeepMixin, with_tensorkeep

_started: set[str] = set()
"""The output folders in which this process has trained."""


class _Wrapped:
    """It stands before `TensorkeepMixin`."""

    args: Any

    def _options_for_run(self, chosen: dict[str, Any]) -> dict[str, Any]:
        wrapping = msgspec.json.decode(os.environ[WRAPPING_VARIABLE], type=Wrapping)
        options, turn = dict(wrapping.options), _enrol(Path(wrapping.roster), os.path.abspath(self.args.output_dir))
        if wrapping.deadline is not None:
            options["stop_after"] = datetime.datetime.fromtimestamp(wrapping.deadline, datetime.timezone.utc)
        if turn > 1 and "mirror" in options:  # It would otherwise resume the training before it.
            options["mirror"] = f"{options['mirror'].rstrip('/')}-{turn}"
        return chosen | options

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        folder = os.path.abspath(self.args.output_dir)
        if not (resume_from_checkpoint or options.get("trial") or folder in _started):
            resume_from_checkpoint = True
        _started.add(folder)
        return super().train(resume_from_checkpoint, *arguments, **options)  # type: ignore[misc]


@functools.cache
def class_for(trainer_class: type) -> type:
    if issubclass(trainer_class, _Wrapped) or WRAPPING_VARIABLE not in os.environ:
        return trainer_class
    saving = trainer_class if issubclass(trainer_class, TensorkeepMixin) else with_tensorkeep(trainer_class)
    return type(trainer_class.__name__, (_Wrapped, saving), {"__module__": trainer_class.__module__})


def _enrol(roster: Path, folder: str) -> int:
    """Returns which of the command's output folders this is, counted from 1. A requeued command has the same order."""
    with contextlib.suppress(OSError):  # A launcher may have started this process on another machine.
        with roster.open("a") as file:
            file.write(f"{json.dumps(folder)}\n")
        return list(dict.fromkeys(map(json.loads, roster.read_text().splitlines()))).index(folder) + 1
    return 1
