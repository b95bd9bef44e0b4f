"""What `tensorkeep plot` reads of a run."""

from dataclasses import dataclass

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import current_line, parse_best, ranked
from tensorkeep.sources.history import run_curves


@dataclass(frozen=True)
class Best:
    """The checkpoint that `RUN@best` means."""

    step: int
    metric: str
    score: float
    higher_is_better: bool


@dataclass(frozen=True)
class Curve:
    """What `--json` prints."""

    run: str
    metric: str
    steps: list[int]
    values: list[float]
    checkpoints: list[int]
    """The steps at which the run has a checkpoint."""
    best: Best | None


def read_curves(run: str, catalog: Catalog) -> list[Curve]:
    logged = run_curves(catalog)
    saved = sorted({entry.record.step for entry in current_line(catalog.entries())})
    best = _best(catalog)
    return [Curve(run, metric, steps, values, saved, best) for metric, (steps, values) in logged.items()]


def _best(catalog: Catalog) -> Best | None:
    rule = catalog.policy().best
    ranking = ranked(catalog.entries(), rule)
    if not rule or not ranking:
        return None
    metric, sign = parse_best(rule)
    return Best(ranking[0].record.step, metric, ranking[0].metrics[metric], sign < 0)
