"""Collect measurements and targets, and lay them out as Markdown."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

Samples = dict[str, list[float]]
"""By contender, in seconds or bytes."""

_SCALES = {"ms": 1e3, "µs": 1e6, "MB": 1e-6, "x": 1, "count": 1}


class Measurement(NamedTuple):
    title: str
    samples: Samples
    unit: str

    @property
    def medians(self) -> dict[str, float]:
        return {name: statistics.median(values) for name, values in self.samples.items()}

    def cell(self, contender: str) -> str:
        values = [value * _SCALES[self.unit] for value in self.samples.get(contender, ())]
        if not values:
            return ""
        spread = f" ({_figure(min(values))} to {_figure(max(values))})" if len(values) > 1 else ""
        return _figure(statistics.median(values)) + spread


@dataclass
class Report:
    measurements: list[Measurement] = field(default_factory=list)
    targets: list[tuple[str, float, str, bool]] = field(default_factory=list)

    def table(self, title: str, samples: Samples, unit: str = "ms") -> dict[str, float]:
        self.measurements.append(Measurement(title, samples, unit))
        return self.measurements[-1].medians

    def at_most(self, measure: str, value: float, limit: float) -> None:
        self.targets.append((measure, value, f"at most {limit:,g}", value <= limit))

    def at_least(self, measure: str, value: float, limit: float) -> None:
        self.targets.append((measure, value, f"at least {limit:,g}", value >= limit))

    def extend(self, other: "Report") -> None:
        self.measurements += other.measurements
        self.targets += other.targets

    def markdown(self) -> str:
        """Measurements with the same first contender share a table."""
        groups: dict[str, list[Measurement]] = defaultdict(list)
        for measurement in self.measurements:
            groups[next(iter(measurement.samples))].append(measurement)
        tables = []
        for group in groups.values():
            names = list(dict.fromkeys(name for measurement in group for name in measurement.samples))
            rows = [[f"{m.title}, {m.unit}", *map(m.cell, names)] for m in group]
            tables.append(_table(["", *names], rows))
        rows = [
            [measure, _figure(value), target, "met" if met else "**missed**"]
            for measure, value, target, met in self.targets
        ]
        if rows:
            tables.append(_table(["target", "measured", "wanted", ""], rows))
        return "\n".join(tables)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
