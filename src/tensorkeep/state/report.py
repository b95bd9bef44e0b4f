"""`LoadReport`: what a load did with each key."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What `load_into` did with each key. It prints as a short table.

    Keys are spelt as in the target, without the prefixes of wrappers such as DDP.

    Args:
        loaded: The keys that were filled.
        missing: The keys that only the target has. They keep their values.
        unexpected: The keys that only the source has, or that the module itself refused.
        skipped: The keys that `skip`, `mismatch` or a `rename` function left out, which keep their values, and those
            of an idle adapter that the target lacks.
        resized: By key, the saved and the live shape. What lies outside their overlap keeps its values.
        renamed: From the source's key to the target's.
        cast: By key, the saved and the live dtype.
        unmade: What is still on the meta device, such as non-persistent buffers.

    Example:
        report = tensorkeep.load_into(model, "backbone.safetensors", strict=False)
        assert report.missing == ["head.weight", "head.bias"]
    """

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    resized: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)
    unmade: list[str] = field(default_factory=list)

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
