"""Tell a file's format by its content, and read it to a value with lazy tensors."""

import re
from typing import Any

from tensorkeep.blocks.payload import Bytes
from tensorkeep.errors import CheckpointError, DamagedError
from tensorkeep.foreign import array_files, torch_files
from tensorkeep.foreign.archive import Archive
from tensorkeep.foreign.lazy import Materialized
from tensorkeep.foreign.regions import reading
from tensorkeep.values.config import read_json_object

_NOT_CHECKPOINTS = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|body)": "is a web page: the download probably failed",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed. Unpack it first",
    rb"\x89HDF": "is an HDF5 file, as Keras writes, which tensorkeep does not read",
    rb"GGUF": "is a GGUF file, which tensorkeep does not read",
    rb"\x93NUMPY": "is a lone NumPy array. Use numpy.load",
    rb"\0+\Z": "begins with zeros, as a file does after a crash or an unfinished download",
    rb"\Z": "is empty, as a file is when its save or download was interrupted",
}
"""How files begin that people mistake for checkpoints, and what to tell them."""
_FORMAT_PROBE_BYTES = 512


def format_of(data: Bytes) -> str | None:
    """Name the format by the file's first bytes. "stream" is the pickle stream of older versions of torch."""
    return _format_of_start(bytes(data[:_FORMAT_PROBE_BYTES]))


def _format_of_start(start: bytes) -> str | None:
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if start[8:9] == b"{" and start[5:8] == b"\0\0\0":  # The header's length is followed by its JSON.
        return "safetensors"
    if start[257:262] == b"ustar":
        return "tar"
    # A binary pickle begins with its protocol. In a text pickle, torch's magic number comes first.
    if re.match(rb"\x80[\x02-\x05]|L119547037146038801333356L", start):
        return "stream"
    return None


def read_bytes(data: Bytes, place: str, *, nested: bool = False) -> Any:
    """Read a file of any known format. A `nested` one lies inside another, and may not hold further files."""
    with reading(place):
        start = bytes(data[:_FORMAT_PROBE_BYTES])
        match _format_of_start(start):
            case "zip":
                return _read_archive(Archive(data, place), nested)
            case "safetensors":
                return array_files.read_safetensors(data, place)
            case "tar":
                return torch_files.read_tar(data, place)
            case "stream":
                return torch_files.read_stream(data, place)
    for pattern, cause in _NOT_CHECKPOINTS.items():
        if re.match(pattern, start):
            raise DamagedError(f"{place} {cause}.")
    raise DamagedError(
        f"{place} is in no format that tensorkeep knows, or its start is damaged. It begins {start[:24]!r}."
    )


def _read_archive(archive: Archive, nested: bool) -> Any:
    folder = torch_files.pickle_folder(archive)
    if folder is not None:
        return torch_files.read_zip(archive, folder)
    if all(name.endswith(".npy") for name in archive.names):
        return array_files.read_npz(archive)
    weights = [name for name in archive.names if name.endswith(".pth") or name == "parameters"]
    if nested or "data" not in archive or not weights:
        raise CheckpointError(
            f"{archive.place} is a zip archive, but not torch's, NumPy's or stable-baselines'. Unpack it first."
        )
    return _read_stable_baselines(archive, weights)


def _read_stable_baselines(archive: Archive, weights: list[str]) -> dict[str, Any]:
    parts = {"data": read_json_object(archive.read("data"), f"data in {archive.place}")}
    for name in weights:
        member = archive.member(name)
        if isinstance(member, Materialized):  # Inflate it once, and not again for each tensor in it.
            member = member[:]
        parts[name.removesuffix(".pth")] = read_bytes(member, f"{name} in {archive.place}", nested=True)
    return parts
