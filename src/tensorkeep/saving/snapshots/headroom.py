"""How much more memory this process can take."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class _Layout(NamedTuple):
    """Where one version of cgroups keeps its figures."""

    folder: str
    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]
    """The rows of `memory.stat` that count as used, but that the kernel frees on demand."""


_VERSION_1 = _Layout(
    "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _Layout("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def available_memory() -> int:
    """The machine's figure knows nothing of a container's or a Slurm job's limit."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """A limit may be set on our own group or on any above it. A container sees its own as the root."""
    if not MEMBERSHIP.exists():
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout, group = _VERSION_1 if controllers else _VERSION_2, Path(name.lstrip("/"))
        for level in (group, *group.parents):
            yield from _room_in(CGROUPS / layout.folder / level, layout)


def _room_in(folder: Path, layout: _Layout) -> list[int]:
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used = int((folder / layout.usage).read_text()) - sum(int(statistics.get(row, 0)) for row in layout.cache)
        limits = [(folder / name).read_text().strip() for name in layout.limits]
    except OSError:  # This level is hidden from us, or does not count memory.
        return []
    return [int(limit) - used for limit in limits if limit != "max"]
