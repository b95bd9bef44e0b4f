"""Which checkpoint a name means."""

import math
import re
from collections.abc import Sequence

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.notes import Entry
from tensorkeep.errors import NotFoundError, choices

_STEP = re.compile(r"[0-9]{1,18}")
_PIN = re.compile(r"(?![0-9.]*\Z)\w[\w.+=-]{0,99}")
_NUMBER = re.compile(r"#[0-9]{1,18}")


def parse_best(best: str) -> tuple[str, int]:
    """The metric, and the sign that makes lower better."""
    metric, _, direction = best.rpartition(":")
    if not metric or direction not in ("min", "max"):
        raise ValueError(f"best={best!r} needs a metric and a direction, as in 'val_loss:min' or 'accuracy:max'.")
    return metric, 1 if direction == "min" else -1


def current_line(entries: Sequence[Entry]) -> list[Entry]:
    """The checkpoints that no rollback has abandoned."""
    return [entry for entry in entries if not entries[-1].record.abandons(entry.record)]


def fallback_order(entries: Sequence[Entry]) -> list[Entry]:
    """The checkpoints that can be resumed, in the order in which a resume tries them: newest first.

    A rollback had its reason, so those that one has abandoned are the last resort.
    """
    current = set(current_line(entries))
    newest_first = [entry for entry in reversed(entries) if not entry.thinned]
    return sorted(newest_first, key=lambda entry: entry not in current)


def ranked(entries: Sequence[Entry], best: str | None) -> list[Entry]:
    """The scored checkpoints, best first. The earlier wins a tie."""
    if best is None:
        return []
    metric, sign = parse_best(best)
    scored = [entry for entry in current_line(entries) if not math.isnan(entry.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda entry: sign * entry.metrics[metric])


def number_in(at: str) -> int | None:
    return int(at[1:]) if _NUMBER.fullmatch(at) else None


def select(catalog: Catalog, at: str) -> Entry:
    """`at` is what follows the `@` of a source."""
    place, entries = catalog.storage.location, catalog.entries()
    if (number := number_in(at)) is not None:
        if number in catalog.unreadable:
            raise catalog.unreadable[number]
        matches = [entry for entry in entries if entry.number == number]
        fate = "has been removed from" if number in catalog.removed else "is not in"
        missing = f"#{number} {fate} {place}. Its numbers: {choices(entry.number for entry in entries)}."
    elif at == "latest":
        newer = [n for n in catalog.unreadable if not entries or n > entries[-1].number]
        if newer:
            older = f" The newest that can be read is {place}@#{entries[-1].number}." if entries else ""
            error = catalog.unreadable[max(newer)]
            raise type(error)(f"The latest checkpoint is damaged: {error}.{older}")
        matches, missing = entries, f"{place} holds no checkpoint."
    elif at == "best":
        best = catalog.policy().best
        matches = ranked(entries, best)[:1]
        metrics = choices(dict.fromkeys(name for entry in entries for name in entry.metrics))
        cause = f"none has a score for {best!r}" if best else "it was not saved with Run(best=...)"
        missing = f"{place} has no best checkpoint: {cause}. Its metrics: {metrics}."
    elif _STEP.fullmatch(at):
        matches = [entry for entry in entries if entry.record.step == int(at)]
        steps = choices(sorted({entry.record.step for entry in entries}))
        missing = f"{place} has no checkpoint of step {at}. Its steps: {steps}."
    else:
        matches = [entry for entry in entries if at in entry.pins]
        pins = choices(sorted({pin for entry in entries for pin in entry.pins}))
        missing = f"{place} has no pin {at!r}. Its pins: {pins}. Also: latest, best, a step, or #number."
    if not matches:
        raise NotFoundError(missing)
    return matches[-1]


def is_pin_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("best", "latest") and bool(_PIN.fullmatch(name))


def check_pin_name(name: str) -> None:
    if not is_pin_name(name):
        raise ValueError(
            f"{name!r} cannot name a pin. Use up to 100 letters, digits and ._+=-, as in 'paper-v1', "
            "but not 'best', 'latest' or a number, which already name checkpoints."
        )
