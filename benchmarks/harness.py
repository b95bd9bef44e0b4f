"""Time contenders in turn, and report medians, spread and ratios."""

import contextlib
import gc
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

REPEATS = int(os.environ.get("REPEATS", "5"))
RESULTS = Path("build/benchmarks")

Samples = dict[str, list[float]]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """On the disk under test: that of BENCH_DIR, or of the checkout."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR", RESULTS)) as folder:
        yield Path(folder).resolve()


def seconds(action: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleaved(contenders: dict[str, Callable[[], float]], repeats: int = REPEATS) -> Samples:
    """One round to warm up, then rounds that each begin with another contender."""
    samples: Samples = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(repeats + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            os.sync()
            samples[name].append(contenders[name]())
    return {name: values[1:] for name, values in samples.items()}


def files_under(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_under(path))


def fsync(path: Path, *, evict: bool = False) -> None:
    for file in files_under(path):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            if evict:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@dataclass
class Report:
    """Prints Markdown as results come, and keeps them for the chart."""

    medians: dict[str, dict[str, float]] = field(default_factory=dict)
    targets: list[tuple[str, float, str, bool]] = field(default_factory=list)

    def table(self, title: str, samples: Samples, unit: str = "ms") -> dict[str, float]:
        scale = {"ms": 1e3, "µs": 1e6, "MB": 1e-6}[unit]
        medians = self.medians[title] = {name: statistics.median(values) for name, values in samples.items()}
        ours = next(iter(medians.values()))
        print(f"\n### {title}\n\n| | median, {unit} | range | first row / this |\n|---|--:|--:|--:|")
        for name, values in samples.items():
            low, middle, high = (_figure(value * scale) for value in (min(values), medians[name], max(values)))
            ratio = f"{ours / medians[name]:.2f}" if min(ours, medians[name]) > 0 else ""
            print(f"| {name} | {middle} | {f'{low} to {high}' if len(values) > 1 else ''} | {ratio} |", flush=True)
        return medians

    def at_most(self, measure: str, value: float, limit: float) -> None:
        self.targets.append((measure, value, f"at most {limit:g}", value <= limit))

    def at_least(self, measure: str, value: float, limit: float) -> None:
        self.targets.append((measure, value, f"at least {limit:g}", value >= limit))

    def conclude(self) -> None:
        print("\n### Targets\n\n| measure | measured | target | |\n|---|--:|---|---|")
        for measure, value, target, met in self.targets:
            print(f"| {measure} | {value:.3g} | {target} | {'met' if met else '**missed**'} |")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
