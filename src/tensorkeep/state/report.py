"""`LoadReport`: what a load did with each key."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True, repr=False)
class LoadReport:
    """Keys are the target's, without wrapper prefixes. It prints as a short table."""

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """In the target and not in the source: they keep the values that they had."""
    unexpected: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    resized: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    """The saved and the live shape. What lies outside their overlap keeps the values that it had."""
    renamed: dict[str, str] = field(default_factory=dict)
    """From the source's key to the target's."""
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The saved and the live dtype."""

    def __repr__(self) -> str:
        lines = [f"loaded     {len(self.loaded):>5}"]
        for name in [column.name for column in fields(self)][1:]:
            if keys := getattr(self, name):
                shown = [_example(key, keys) for key in list(keys)[:3]] + ["..."] * (len(keys) > 3)
                lines.append(f"{name:<11}{len(keys):>5}  {', '.join(shown)}")
        return "\n".join(lines)


def _example(key: str, keys: Any) -> str:
    if isinstance(keys, list):
        return key
    return f"{key} -> {keys[key]}" if isinstance(keys[key], str) else f"{key} {keys[key][0]} -> {keys[key][1]}"
