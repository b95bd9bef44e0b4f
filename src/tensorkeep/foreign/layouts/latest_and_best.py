"""`model.pth.tar` and `model_best.pth.tar`, with each epoch's scores in `model_001.txt`."""

import functools
import re

from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.found import Found, Layout, Piece, numbers_in
from tensorkeep.foreign.regions import reading

BEST_PIN = "imported-best"

_WEIGHTS = ("model_best.pth.tar", "model.pth.tar", "checkpoint.pth.tar")
_SCORES = re.compile(r"model_([0-9]{1,15})\.txt")
_LINE = re.compile(r"(\S.*?)\s+(?:(?:tensor|array|np\.\w+)\(\[*\s*([^\s,\])]+)\]*(?:,\s*\w+=.*)?\)|(\S+))")


def read_latest_and_best(folder: Folder) -> Layout | None:
    names = folder.names()
    present = [name for name in _WEIGHTS if name in names]
    if not present:
        return None
    layout = Layout(
        ignored=[name for name in names if name not in (*present, "model_best.txt") and not _SCORES.fullmatch(name)]
    )
    for match in filter(None, map(_SCORES.fullmatch, names)):
        layout.log(int(match[1]), layout.attempt(functools.partial(_scores, folder, match[0], layout.problems)) or {})
    by_epoch: dict[int | None, Found] = {}
    for name in present:
        if found := layout.attempt(functools.partial(_checkpoint, folder, name)):
            found.pin = (
                BEST_PIN if name == _WEIGHTS[0] or (found.step in by_epoch and by_epoch[found.step].pin) else None
            )
            found.metrics = layout.metrics_at(found.step or 0) | found.metrics
            by_epoch[found.step] = found
    layout.checkpoints = sorted(by_epoch.values(), key=lambda found: found.step or 0)
    return layout


def _checkpoint(folder: Folder, name: str) -> Found:
    value, place = folder.read(name), folder.place(name)
    with reading(place):
        if not isinstance(value, dict) or "state_dict" not in value:
            return Found(place, [Piece(None, lambda: value)], folder.modified(name))
        parts = {"model" if key == "state_dict" and "model" not in value else key: item for key, item in value.items()}
        epoch = numbers_in({"epoch": value.get("epoch")}, place).get("epoch")
        step = None if epoch is None else max(0, int(epoch))
        return Found(
            place, [Piece(None, lambda: parts)], folder.modified(name), step, numbers_in(value.get("scores"), place)
        )


def _scores(folder: Folder, name: str, problems: list[str]) -> dict[str, float]:
    try:
        lines = folder.text(name).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{folder.place(name)} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    scores = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        match = _LINE.fullmatch(line) if len(line) < 1000 and "\0" not in line else None
        try:
            if line:
                scores[match[1]] = float(match[2] or match[3])  # type: ignore[index]
        except (TypeError, ValueError):
            problems.append(f"{folder.place(name)}, line {number}: {line[:60]!r} is not a name, a space and a number.")
    return scores
