"""The file `P` of a reinforcement-learning agent, with its fallbacks.

`P.backup` is a second copy of `P`. Where torch.save failed, the saver wrote two TorchScript archives and a JSON file.
"""

import re

from tensorkeep.blocks.payload import windows
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.layout import ForeignCheckpoint, Layout, Piece
from tensorkeep.foreign.lazy import foreign_draft
from tensorkeep.foreign.open_file import FileValue

_POLICY = ".policy.jit"
_TARGET = ".target.jit"
_PARAMS = ".params.json"
_FALLBACK = re.compile(r"(.+)\.(?:backup|policy\.jit)")


def read_agent(folder: Folder, name: str) -> Layout | None:
    """Take the newest copy that is undamaged, or else the TorchScript files."""
    has_torchscript = all(folder.is_file(name + suffix) for suffix in (_POLICY, _TARGET, _PARAMS))
    if not has_torchscript and not folder.is_file(f"{name}.backup"):
        return None
    layout = Layout()
    copies = [copy for copy in (name, f"{name}.backup") if folder.is_file(copy)]
    for copy in sorted(copies, key=folder.modified, reverse=True):
        read = layout.attempt(_read_copy, folder, copy)
        if read is None:
            continue
        if not isinstance(read.value, dict) or "policy_net" not in read.value:
            return None  # Any file may have a `.backup`. If it is no agent's, the name means that very file.
        layout.checkpoints.append(_checkpoint(folder, copy, read))
        return layout
    if has_torchscript:
        read = layout.attempt(_read_torchscript, folder, name)
        if read is not None:
            layout.checkpoints.append(_checkpoint(folder, name + _POLICY, read))
            return layout
    raise layout.failure(f"No copy of {folder.place(name)} can be read")


def read_agent_folder(folder: Folder) -> Layout | None:
    """Read a folder that holds the files of exactly one agent."""
    agents = {match[1] for match in map(_FALLBACK.fullmatch, folder.names()) if match}
    return read_agent(folder, agents.pop()) if len(agents) == 1 else None


def _checkpoint(folder: Folder, name: str, read: FileValue) -> ForeignCheckpoint:
    return ForeignCheckpoint(folder.place(name), [Piece.of_value(None, read)], folder.modified(name))


def _read_copy(folder: Folder, name: str) -> FileValue:
    return _verified(folder.read(name))


def _read_torchscript(folder: Folder, name: str) -> FileValue:
    policy, target = folder.read(name + _POLICY), folder.read(name + _TARGET)
    value = {"policy_net": policy.value, "target_net": target.value, **folder.json(name + _PARAMS)}
    return _verified(FileValue(value, [*policy.files, *target.files]))


def _verified(read: FileValue) -> FileValue:
    """Read every tensor, so that damage shows now, while another copy can still be chosen."""
    for payload in foreign_draft(read.value).payloads.values():
        for _ in windows(payload.data):
            pass
    return read
