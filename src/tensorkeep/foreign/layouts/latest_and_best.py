"""`model.pth.tar` and `model_best.pth.tar`, with each epoch's scores in `model_001.txt`."""

import re

from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.failures import reading
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.layout import ForeignCheckpoint, Layout, Piece, array_names_in, as_number, numbers_in
from tensorkeep.foreign.open_file import FileValue

BEST_PIN = "imported-best"

_BEST = "model_best.pth.tar"
_WEIGHTS = (_BEST, "model.pth.tar", "checkpoint.pth.tar")
_SCORES = re.compile(r"model_([0-9]{1,15})\.txt")
_LINE = re.compile(r"(\S.*?)\s+(?:(?:tensor|array|np\.\w+)\(\[*\s*([^\s,\])]+)\]*(?:,\s*\w+=.*)?\)|(\S+))")
"""A name, and then a number that is either wrapped, as in `tensor([0.5], device='cpu')`, or bare."""
_NUMBERS = r"(?:[-+0-9.e\s,\[\]]|nan|inf|True|False)*(?:\)|\w+=.*)?"
_ARRAY_START = re.compile(r"(\S.*?)\s+(?:(?:tensor|array)\()?\[" + _NUMBERS)
_ARRAY_REST = re.compile(_NUMBERS)
"""NumPy and torch print a long array over several lines."""
_MAX_LINE = 1000


def read_latest_and_best(folder: Folder) -> Layout | None:
    names = folder.names()
    weights = [name for name in _WEIGHTS if name in names]
    if not weights:
        return None
    layout = Layout()
    for name in names:
        if match := _SCORES.fullmatch(name):
            scores = layout.attempt(_read_scores, folder, name, layout)
            layout.log(int(match[1]), scores or {})
        elif name not in (*weights, "model_best.txt"):
            layout.ignored.append(name)
    # If the latest epoch is also the best, the two files are one checkpoint, which keeps the pin.
    by_epoch: dict[int | None, ForeignCheckpoint] = {}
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


def _read_checkpoint(folder: Folder, name: str) -> ForeignCheckpoint:
    read, place = folder.read(name), folder.place(name)
    value = read.value
    with reading(place):
        if not isinstance(value, dict) or "state_dict" not in value:
            return ForeignCheckpoint(place, [Piece.of_value(None, read)], folder.modified(name))
        new_keys = {} if "model" in value else {"state_dict": "model"}
        parts = {new_keys.get(key, key): item for key, item in value.items()}
        epoch = as_number("epoch", value.get("epoch"), place)
        step = None if epoch is None else max(0, int(epoch))
        found = ForeignCheckpoint(
            place, [Piece.of_value(None, FileValue(parts, read.files))], folder.modified(name), step
        )
        found.metrics = numbers_in(value.get("scores"), place)
        found.array_scores = array_names_in(value.get("scores"))
        return found


def _read_scores(folder: Folder, name: str, layout: Layout) -> dict[str, float]:
    lines = folder.text(name).splitlines()
    scores = {}
    open_brackets = 0
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line:
            continue
        if open_brackets > 0 and _ARRAY_REST.fullmatch(line[:_MAX_LINE]):
            open_brackets += _brackets_opened(line)
            continue
        score, array = _parse_score(line), _array_name(line)
        open_brackets = 0 if array is None else _brackets_opened(line)
        if score is not None and open_brackets <= 0:
            metric, value = score
            scores[metric] = value
        elif array is not None:
            layout.array_scores.add(array)
        else:
            cause = f"{line[:60]!r} is not a name, a space and a number"
            layout.problems.append(CheckpointError(f"{folder.place(name)}, line {number}: {cause}."))
    return scores


def _brackets_opened(line: str) -> int:
    return line.count("[") + line.count("(") - line.count("]") - line.count(")")


def _array_name(line: str) -> str | None:
    """Return the score's name if the line holds an array, or the start of one."""
    match = _ARRAY_START.fullmatch(line[:_MAX_LINE])
    return match[1] if match else None


def _parse_score(line: str) -> tuple[str, float] | None:
    if len(line) >= _MAX_LINE or "\0" in line:
        return None
    match = _LINE.fullmatch(line)
    if match is None:
        return None
    metric, wrapped, bare = match.groups()
    try:
        return metric, float(wrapped or bare)
    except ValueError:
        return None
