"""The parts of one save: the user's, and the reserved ones."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tensorkeep.blocks.payload import Draft
from tensorkeep.blocks.tree import Entries
from tensorkeep.catalog.record import HISTORY_PART, RNG_PART
from tensorkeep.state import generators
from tensorkeep.state.capture import Capture
from tensorkeep.state.tracking import check_part_names
from tensorkeep.values.encode import Encoder


def capture(tracked: Mapping[str, Any], state: Mapping[str, Any] | None) -> Draft:
    if state is not None and not isinstance(state, Mapping):
        raise TypeError(f"state= is a dict of parts, such as {{'model': ...}}, not a {type(state).__name__}.")
    state = state or {}
    check_part_names(state)
    if twice := tracked.keys() & state.keys():
        raise ValueError(f"{sorted(twice)} are tracked, and in state= too. Leave them out of one.")
    if not tracked and not state:
        raise ValueError("There is nothing to save. Call track(model=...) first, or pass state=.")
    return Capture().draft({**tracked, **state, RNG_PART: generators.global_state()})


def add_history(draft: Draft, history: object) -> None:
    assert isinstance(draft.tree, Entries)
    encoded = Encoder().draft(history)
    draft.tree.keys.append(HISTORY_PART)
    draft.tree.values.append(encoded.tree)
    for array, payload in encoded.payloads.items():
        draft.payloads[array] = msgspec.structs.replace(payload, stable=True)
