"""Implicitron's `model_epoch_00000012.pth`, `_opt.pth` and `_stats.jgz`."""

import json
import re

from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.failures import Unsupported, reading
from tensorkeep.foreign.folder import MAX_TEXT_BYTES, Folder
from tensorkeep.foreign.formats import inflate_start
from tensorkeep.foreign.layouts.layout import ForeignCheckpoint, Layout, Piece

_MEMBER = re.compile(r"model_epoch_([0-9]{1,15})(\.pth|_opt\.pth|_stats\.jgz)")
_EVALUATIONS = ("stats_test_2.jgz", "stats_test.jgz")
"""The first of these that has results is used."""


def read_epoch_triples(folder: Folder) -> Layout | None:
    names = folder.names()
    files: dict[tuple[int, str], str] = {}
    for name in names:
        if match := _MEMBER.fullmatch(name):
            epoch, suffix = int(match[1]), match[2]
            files[epoch, suffix] = name
    if not files:
        return None
    used = {*files.values(), *_EVALUATIONS}
    layout = Layout(ignored=[name for name in names if name not in used])
    epochs = sorted({epoch for epoch, _ in files})
    _add_curves(layout, folder, [files[epoch, "_stats.jgz"] for epoch in epochs if (epoch, "_stats.jgz") in files])
    for epoch in epochs:
        _add_epoch(layout, folder, epoch, files.get((epoch, ".pth")), files.get((epoch, "_opt.pth")))
    if layout.checkpoints:
        _add_evaluation(layout, folder, [name for name in _EVALUATIONS if name in names])
    return layout


def _add_curves(layout: Layout, folder: Folder, stats_files: list[str]) -> None:
    """Each file repeats the whole history, so the newest that can be read is enough."""
    for name in reversed(stats_files):
        curves = layout.attempt(_read_curves, folder, name, layout.array_scores)
        if curves is not None:
            layout.curves = curves
            return


def _add_epoch(layout: Layout, folder: Folder, epoch: int, model: str | None, optimizer: str | None) -> None:
    if model:
        pieces = [Piece.of_file("model", folder, model)]
        if optimizer:
            pieces.append(Piece.of_file("optimizer", folder, optimizer))
        found = ForeignCheckpoint(folder.place(model), pieces, folder.modified(model), epoch, layout.metrics_at(epoch))
        layout.checkpoints.append(found)
    elif optimizer:
        layout.problems.append(CheckpointError(f"{folder.place(optimizer)} has no model beside it."))


def _add_evaluation(layout: Layout, folder: Folder, evaluation_files: list[str]) -> None:
    """Give the folder's evaluation results to its last checkpoint, with a prefix where training uses the same name."""
    for name in evaluation_files:
        curves = layout.attempt(_read_curves, folder, name, layout.array_scores)
        if not curves:
            continue
        for metric, values in curves.items():
            key = f"evaluation/{metric}" if metric in layout.curves else metric
            layout.checkpoints[-1].metrics[key] = values[max(values)]
        return


def _read_curves(folder: Folder, name: str, array_scores: set[str]) -> dict[str, dict[int, float]]:
    """Return each metric's mean for each epoch. The file is JSON inside a JSON string, and so is each meter in it."""
    with reading(folder.place(name)):
        stats = json.loads(json.loads(_gunzip(folder, name)))["stats"]
        curves = {}
        for group, meters in stats.items():
            for metric, meter in meters.items():
                history = json.loads(meter).get("history") or ()
                if any(isinstance(value, list) for values in history for value in values or ()):
                    array_scores.add(f"{group}/{metric}")
                    continue
                means = {epoch: sum(values) / len(values) for epoch, values in enumerate(history) if values}
                if means:
                    curves[f"{group}/{metric}"] = means
        return curves


def _gunzip(folder: Folder, name: str) -> bytes:
    text = inflate_start(folder.data(name), MAX_TEXT_BYTES + 1)
    if len(text) > MAX_TEXT_BYTES:
        raise Unsupported("inflates past the limit of 256 MiB")
    return text
