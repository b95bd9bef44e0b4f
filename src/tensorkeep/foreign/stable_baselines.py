"""The zip archive in which stable-baselines saves an agent: its settings as JSON in `data`, and files of weights."""

from typing import Any

from tensorkeep.foreign.archive import Archive
from tensorkeep.foreign.open_file import OpenFile
from tensorkeep.values.config import read_json_object


def is_saved_agent(archive: Archive) -> bool:
    return "data" in archive and bool(_weight_files(archive))


def read_saved_agent(archive: Archive, file: OpenFile) -> dict[str, Any]:
    parts = {"data": read_json_object(archive.read("data"), f"data in {archive.place}")}
    for name in _weight_files(archive):
        parts[name.removesuffix(".pth")] = file.read_inner(archive.inner_file(name), name)
    return parts


def _weight_files(archive: Archive) -> list[str]:
    return [name for name in archive.names if name.endswith(".pth") or name == "parameters"]
