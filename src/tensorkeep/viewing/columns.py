"""Which metrics tables show first, and how their rows are sorted."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from tensorkeep.catalog.select import parse_best
from tensorkeep.sources.nearest import nearest_names

AnyRow = TypeVar("AnyRow")

_HOUSEKEEPING = re.compile(
    r"best_step|epoch|grad_norm|learning_rate|total_flos|.*(runtime|per_second|tokens|tokens_seen)"
)
"""What frameworks log beside their scores."""


def by_importance(metrics: Iterable[str]) -> list[str]:
    """A table has room for only a few, so scores come first."""
    return sorted(dict.fromkeys(metrics), key=_importance)


def _importance(metric: str) -> int:
    if _HOUSEKEEPING.fullmatch(metric):
        return 2
    return 0 if metric.startswith("eval_") else 1


def best_metrics(bests: Iterable[str | None]) -> list[str]:
    """The scores that these values of `best=` name."""
    metrics = dict.fromkeys(parse_best(best)[0] for best in bests if best)
    return [metric for metric in metrics if not _HOUSEKEEPING.fullmatch(metric)]


def parse_sort(sort: str, bests: Iterable[str | None], names: Collection[str], refusal: str) -> tuple[str, int]:
    """Return the name to sort by, and 1 for lowest first or -1 for highest first.

    `bests` are the runs' values of `best=`, which give a metric its direction. `refusal` begins the error's message.
    """
    if sort in names:
        signs = dict(parse_best(best) for best in bests if best)
        return sort, signs.get(sort, 1)
    name, _, direction = sort.rpartition(":")
    if name in names:
        return parse_best(sort)
    unknown = name if direction in ("min", "max") else sort
    raise ValueError(f"{refusal} {unknown!r}.{nearest_names(unknown, names)}")


def sorted_by(rows: Sequence[AnyRow], value_of: Callable[[AnyRow], object], sign: int) -> list[AnyRow]:
    """Numbers come before text, and rows without a value go last, in either direction."""
    numbers, texts, missing = [], [], []
    for row in rows:
        value = value_of(row)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            missing.append(row)
        elif isinstance(value, (int, float)):
            numbers.append((value, row))
        else:
            texts.append((str(value), row))
    numbers.sort(key=lambda pair: pair[0], reverse=sign < 0)
    texts.sort(key=lambda pair: pair[0], reverse=sign < 0)
    return [row for _, row in numbers] + [row for _, row in texts] + missing
