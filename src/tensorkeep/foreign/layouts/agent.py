"""An agent's file `P`, with `P.backup` and a TorchScript trio to fall back on."""

import re
from typing import Any

from tensorkeep.blocks.payload import windows
from tensorkeep.errors import DamagedError, bullet_lines
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.found import Found, Layout, Piece
from tensorkeep.foreign.lazy import foreign_draft

_TRIO = (".policy.jit", ".target.jit", ".params.json")
_FALLBACK = re.compile(r"(.+)\.(?:backup|policy\.jit)")


def read_agent(folder: Folder, name: str) -> Layout | None:
    has_trio = all(folder.is_file(name + suffix) for suffix in _TRIO)
    if not has_trio and not folder.is_file(f"{name}.backup"):
        return None
    layout = Layout()
    copies = sorted(filter(folder.is_file, (name, f"{name}.backup")), key=folder.modified, reverse=True)
    for copy in copies:
        if (value := layout.attempt(lambda: _whole(folder.read(copy)))) is not None:  # noqa: B023
            if not isinstance(value, dict) or "policy_net" not in value:
                return None  # anyone's file may have a `.backup`, and then the name means that very file
            break
    else:
        copy, value = name + _TRIO[0], layout.attempt(lambda: _whole(_from_trio(folder, name))) if has_trio else None
    if value is None:
        raise DamagedError(f"No copy of {folder.place(name)} is whole:{bullet_lines(layout.problems)}")
    layout.checkpoints.append(Found(folder.place(copy), [Piece(None, lambda: value)], folder.modified(copy)))
    return layout


def read_agent_folder(folder: Folder) -> Layout | None:
    names = {match[1] for name in folder.names() if (match := _FALLBACK.fullmatch(name))}
    return read_agent(folder, names.pop()) if len(names) == 1 else None


def _from_trio(folder: Folder, name: str) -> dict[str, Any]:
    policy, target, numbers = (name + suffix for suffix in _TRIO)
    return {"policy_net": folder.read(policy), "target_net": folder.read(target), **folder.json(numbers)}


def _whole(value: Any) -> Any:
    for payload in foreign_draft(value).payloads.values():
        for _ in windows(payload.data):
            pass
    return value
