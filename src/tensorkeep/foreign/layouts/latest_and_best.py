"""`model.pth.tar` and `model_best.pth.tar`, with each epoch's scores in `model_001.txt`."""

import re

from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.found import Found, Layout, Piece, as_number, numbers_in
from tensorkeep.foreign.regions import reading

BEST_PIN = "imported-best"

_BEST = "model_best.pth.tar"
_WEIGHTS = (_BEST, "model.pth.tar", "checkpoint.pth.tar")
_SCORES = re.compile(r"model_([0-9]{1,15})\.txt")
_LINE = re.compile(r"(\S.*?)\s+(?:(?:tensor|array|np\.\w+)\(\[*\s*([^\s,\])]+)\]*(?:,\s*\w+=.*)?\)|(\S+))")
"""A name, and then a number that is either wrapped, as in `tensor([0.5], device='cpu')`, or bare."""


def read_latest_and_best(folder: Folder) -> Layout | None:
    names = folder.names()
    weights = [name for name in _WEIGHTS if name in names]
    if not weights:
        return None
    layout = Layout()
    for name in names:
        if match := _SCORES.fullmatch(name):
            scores = layout.attempt(_read_scores, folder, name, layout.problems)
            layout.log(int(match[1]), scores or {})
        elif name not in (*weights, "model_best.txt"):
            layout.ignored.append(name)
    # If the latest epoch is also the best, the two files are one checkpoint, which keeps the pin.
    by_epoch: dict[int | None, Found] = {}
    for name in weights:
        found = layout.attempt(_read_checkpoint, folder, name)
        if found is None:
            continue
        if name == _BEST:
            found.pin = BEST_PIN
        elif found.step in by_epoch:
            found.pin = by_epoch[found.step].pin
        found.metrics = layout.metrics_at(found.step or 0) | found.metrics
        by_epoch[found.step] = found
    layout.checkpoints = sorted(by_epoch.values(), key=lambda found: found.step or 0)
    return layout


def _read_checkpoint(folder: Folder, name: str) -> Found:
    value, place = folder.read(name), folder.place(name)
    with reading(place):
        if not isinstance(value, dict) or "state_dict" not in value:
            return Found(place, [Piece.of_value(None, value)], folder.modified(name))
        new_keys = {} if "model" in value else {"state_dict": "model"}
        parts = {new_keys.get(key, key): item for key, item in value.items()}
        epoch = as_number("epoch", value.get("epoch"), place)
        step = None if epoch is None else max(0, int(epoch))
        metrics = numbers_in(value.get("scores"), place)
        return Found(place, [Piece.of_value(None, parts)], folder.modified(name), step, metrics)


def _read_scores(folder: Folder, name: str, problems: list[str]) -> dict[str, float]:
    try:
        lines = folder.text(name).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{folder.place(name)} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    scores = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line:
            continue
        score = _parse_score(line)
        if score is None:
            problems.append(f"{folder.place(name)}, line {number}: {line[:60]!r} is not a name, a space and a number.")
        else:
            metric, value = score
            scores[metric] = value
    return scores


def _parse_score(line: str) -> tuple[str, float] | None:
    if len(line) >= 1000 or "\0" in line:
        return None
    match = _LINE.fullmatch(line)
    if match is None:
        return None
    metric, wrapped, bare = match.groups()
    try:
        return metric, float(wrapped or bare)
    except ValueError:
        return None
