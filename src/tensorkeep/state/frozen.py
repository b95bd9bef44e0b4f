"""Check a live module's frozen weights against the fingerprints that a `Trainable` has stored in their place."""

from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import StateWarning
from tensorkeep.format.tree import KeyPath, path_text
from tensorkeep.messages import bullet_lines
from tensorkeep.state.plan import Plan
from tensorkeep.state.trainable import Trainable, current_fingerprints
from tensorkeep.tensors.fingerprints import plain_parts


def check_base(
    plan: Plan,
    trainable: Trainable | None,
    stored: Mapping[str, str],
    live: Mapping[str, Any],
    path: KeyPath,
    *,
    strict: bool,
) -> None:
    """`stored` has a fingerprint for each name, and `live` the values that the module has for those names."""
    readable = {name: value for name, value in live.items() if plain_parts(value)}
    now = current_fingerprints(readable, trainable)
    lines = [
        f"{name}   {_difference(saved, now.get(name), name in live)}"
        for name, saved in stored.items()
        if now.get(name) != saved
    ]
    if not lines:
        return
    if strict and not (path and path[0] in plan.missing_ok):
        waiver = f"name {path[0]!r} in missing_ok" if plan.resuming else "pass strict=False"
        remedy = "Only fingerprints of these frozen weights are stored. Load the base that it had."
        raise plan.mismatch(path, lines, remedy, f" To go on with this one, {waiver}.")
    message = f"{path_text(path)} was trained on other frozen weights than it has now:{bullet_lines(lines, 6)}"
    plan.warnings.append(StateWarning(message))


def _difference(saved: str, now: str | None, is_live: bool) -> str:
    if now is None:
        return "has no values yet" if is_live else "saved, not live"
    # A fingerprint is a dtype and a shape, and then a sum of the values.
    saved_form, live_form = saved.rpartition(" ")[0], now.rpartition(" ")[0]
    return "has other values" if saved_form == live_form else f"saved {saved_form}, live {live_form}"
