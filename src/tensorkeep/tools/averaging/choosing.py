"""Choose the last or the best checkpoints of a run, or of another tool's folder."""

import math

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import current_line, parse_best, require_all_scores, select
from tensorkeep.errors import NotFoundError
from tensorkeep.messages import choices
from tensorkeep.sources.history import run_curves
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.removal import read_unless_gone
from tensorkeep.sources.resolve import resolve_all
from tensorkeep.sources.runs import find_run, split_source
from tensorkeep.sources.stored import InRun
from tensorkeep.sources.sweeps import ranking_rule


def last_checkpoints(location: str, count: int) -> list[Opened]:
    """Oldest first."""
    found, _ = _checkpoints(location)
    _require_enough(location, found, count, "checkpoints", "keep_last")
    return found[-count:]


def best_checkpoints(location: str, count: int, by: str | None) -> list[Opened]:
    """Best first. `by`, such as "val_loss:min", overrides the run's own `best`. The earlier wins a tie."""
    found, catalog = _checkpoints(location)
    if catalog:
        require_all_scores(catalog)
    if by is None and catalog:
        by = read_unless_gone(found[-1], lambda _: ranking_rule(catalog))
    scores = [dict(opened.metrics) for opened in found]
    if catalog and not (by and any(parse_best(by)[0] in row for row in scores)):
        _add_logged_values(catalog, found, scores)
    metrics = dict.fromkeys(name for row in scores for name in row)
    if by is None:
        raise ValueError(
            f"{location} does not say what makes a checkpoint best. Pass --by METRIC:min or --by METRIC:max. "
            f"Its metrics: {choices(metrics)}."
        )
    metric, sign = parse_best(by)
    if metric not in metrics:
        raise ValueError(f"No checkpoint of {location} has the metric {metric!r}. Its metrics: {choices(metrics)}.")
    score_of = {opened: sign * row.get(metric, math.nan) for opened, row in zip(found, scores, strict=True)}
    scored = [opened for opened in found if not (math.isnan(score_of[opened]) or opened.ailment)]
    _require_enough(location, scored, count, f"healthy checkpoints with a score for {metric!r}", "keep_best")
    return sorted(scored, key=score_of.__getitem__)[:count]


def _checkpoints(location: str) -> tuple[list[Opened], Catalog | None]:
    """Oldest first, without those that a rollback has abandoned, and with only the last save of each step."""
    run, at = split_source(location)
    if at is not None:
        raise ValueError(f"{location} names one checkpoint, and --last and --best take a whole run: {run}")
    catalog = find_run(location)
    if catalog is None:
        found, problems = resolve_all(location)
        if problems:
            raise problems[0][1]
        return found, None
    select(catalog, "latest")  # This raises if the run is empty, or its newest record is damaged.
    by_step = {entry.record.step: entry for entry in current_line(catalog.entries())}
    return [InRun(catalog.storage, entry) for entry in by_step.values()], catalog


def _add_logged_values(catalog: Catalog, found: list[Opened], scores: list[dict[str, float]]) -> None:
    """Add to each checkpoint's scores what the curves have at its step."""
    for name, (steps, values) in run_curves(catalog).items():
        logged = dict(zip(steps, values, strict=True))
        for opened, row in zip(found, scores, strict=True):
            if opened.step in logged:
                row.setdefault(name, logged[opened.step])


def _require_enough(location: str, found: list[Opened], count: int, what: str, option: str) -> None:
    if len(found) < count:
        raise NotFoundError(
            f"{location} has too few {what}: {len(found)} of {count}. Their steps: "
            f"{choices(opened.step for opened in found)}. Ask for fewer, or keep more, as with Run({option}={count})."
        )
