"""Implicitron's `model_epoch_00000012.pth`, `_opt.pth` and `_stats.jgz`."""

import functools
import gzip
import json
import re

from tensorkeep.errors import DamagedError
from tensorkeep.foreign.folder import MAX_TEXT_BYTES, Folder
from tensorkeep.foreign.layouts.found import Found, Layout, Piece
from tensorkeep.foreign.regions import Stream, reading

_MEMBER = re.compile(r"model_epoch_([0-9]{1,15})(\.pth|_opt\.pth|_stats\.jgz)")
_EVALUATIONS = ("stats_test_2.jgz", "stats_test.jgz")


def read_epoch_triples(folder: Folder) -> Layout | None:
    names = folder.names()
    files = {(int(match[1]), match[2]): name for name in names if (match := _MEMBER.fullmatch(name))}
    if not files:
        return None
    layout = Layout(ignored=[name for name in names if name not in {*files.values(), *_EVALUATIONS}])
    epochs = sorted({epoch for epoch, _ in files})
    # Each file repeats the whole history, so the newest that can be read is enough.
    for name in (files[epoch, "_stats.jgz"] for epoch in reversed(epochs) if (epoch, "_stats.jgz") in files):
        if (curves := layout.attempt(functools.partial(_curves, folder, name))) is not None:
            layout.curves = curves
            break
    for epoch in epochs:
        members = {part: files.get((epoch, suffix)) for part, suffix in (("model", ".pth"), ("optimizer", "_opt.pth"))}
        if model := members["model"]:
            pieces = [Piece(part, functools.partial(folder.read, name)) for part, name in members.items() if name]
            layout.checkpoints.append(
                Found(folder.place(model), pieces, folder.modified(model), epoch, layout.metrics_at(epoch))
            )
        elif members["optimizer"]:
            layout.problems.append(f"{folder.place(members['optimizer'])} has no model beside it.")
    for name in _EVALUATIONS:
        if (
            name in names
            and layout.checkpoints
            and (curves := layout.attempt(functools.partial(_curves, folder, name)))
        ):
            scores = {metric: values[max(values)] for metric, values in curves.items()}
            last = layout.checkpoints[-1]
            last.metrics |= {
                f"evaluation/{metric}" if metric in layout.curves else metric: v for metric, v in scores.items()
            }
            break
    return layout


def _curves(folder: Folder, name: str) -> dict[str, dict[int, float]]:
    with reading(folder.place(name)):
        try:
            text = gzip.GzipFile(fileobj=Stream(folder.data(name))).read(MAX_TEXT_BYTES + 1)
        except gzip.BadGzipFile as error:
            raise DamagedError(f"{folder.place(name)} is damaged: {error}") from None
        if len(text) > MAX_TEXT_BYTES:
            raise ValueError("it inflates past the limit of 256 MiB")
        curves = {}
        for group, meters in json.loads(json.loads(text))["stats"].items():
            for metric, meter in meters.items():
                history = json.loads(meter).get("history") or ()
                if means := {epoch: sum(values) / len(values) for epoch, values in enumerate(history) if values}:
                    curves[f"{group}/{metric}"] = means
        return curves
