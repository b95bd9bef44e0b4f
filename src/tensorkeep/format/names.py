"""The names of a run's files, and the endings by which people know checkpoint files.

Whatever in a run does not match these names is not ours, and is left alone.
"""

import os
import re

RECORDS, DATA, NOTES = FOLDERS = ("checkpoints", "data", "notes")

_NUMBER = r"([0-9]{8}|[1-9][0-9]{8,17})"
RECORD_NAME = re.compile(_NUMBER + r"\.json")
NOTE_NAME = re.compile(_NUMBER + r"(\.removed|-[0-9a-f]{16}\.note|-[0-9a-f]{16}\.unpinned|\.unpinned)")
SPARE_NOTE_NAME = re.compile(_NUMBER + r"-[0-9a-f]{16}\.note\.spare")
DATA_NAME = re.compile(_NUMBER + r"-[0-9a-f]{8}(-b?[0-9]{3,}\.safetensors|\.index|\.tmp|\.spare)")

SPARE = ".spare"
"""Ends the name of the second copy of a record or note, which lies in another folder than the first."""
SAFETENSORS = ".safetensors"
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar")
"""Whoever sees one of these expects `torch.load` to read the file."""
CHECKPOINT_SUFFIXES = (*TORCH_SUFFIXES, SAFETENSORS)
"""A file with one of these is a checkpoint."""
GENERIC_TORCH_SUFFIXES = (".bin", ".tar")
"""Files from `torch.save` often have these, but so do many others."""
WRITTEN_TORCH_SUFFIXES = (*TORCH_SUFFIXES, *GENERIC_TORCH_SUFFIXES)
"""An output with one of these names is written as a `torch.save` file."""
POSSIBLE_SUFFIXES = (*CHECKPOINT_SUFFIXES, *GENERIC_TORCH_SUFFIXES, ".npz")
"""A file with one of these may be a checkpoint."""


def number_of(name: str, pattern: re.Pattern[str]) -> int | None:
    match = pattern.fullmatch(name)
    return int(match[1]) if match else None


def random_id() -> str:
    # Never from `random`: training scripts seed it, and a restart would repeat the id.
    return os.urandom(16).hex()


def record_path(number: int) -> str:
    return f"{RECORDS}/{number:08d}.json"


def removal_path(number: int) -> str:
    return f"{NOTES}/{number:08d}.removed"


def note_name(number: int, turn: int) -> str:
    return f"{number:08d}-{turn:016x}.note"


def spare_note_path(name: str) -> str:
    return f"{RECORDS}/{name}{SPARE}"


def stem(number: int, save_id: str) -> str:
    """How every file of one save begins."""
    return f"{number:08d}-{save_id[:8]}"


def temporary_path(number: int, save_id: str) -> str:
    return f"{DATA}/{stem(number, save_id)}.tmp"
