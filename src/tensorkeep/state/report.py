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
    unmade: list[str] = field(default_factory=list)
    """What is still on the meta device, such as non-persistent buffers."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A user's pickle of a report may lack the newer fields."""
        vars(self).update(vars(LoadReport()) | state)

    def __repr__(self) -> str:
        lines = [f"loaded     {len(self.loaded):>5}"]
        for column in fields(self):
            keys = getattr(self, column.name)
            if column.name == "loaded" or not keys:
                continue
            examples = [_example(key, keys) for key in list(keys)[:3]]
            if len(keys) > 3:
                examples.append("...")
            lines.append(f"{column.name:<11}{len(keys):>5}  {', '.join(examples)}")
        return "\n".join(lines)


def _example(key: str, keys: Any) -> str:
    if isinstance(keys, list):
        return key
    if isinstance(keys[key], str):
        return f"{key} -> {keys[key]}"
    saved, live = keys[key]
    return f"{key} {saved} -> {live}"
