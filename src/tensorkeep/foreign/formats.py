"""Tell a file's format by its content, and read it to a value with lazy tensors."""

import gzip
import mmap
import re
import tempfile
from typing import Any

from tensorkeep.blocks.payload import WINDOW, Bytes
from tensorkeep.blocks.singlefile import is_single_file
from tensorkeep.errors import DamagedError
from tensorkeep.foreign import array_files, exported_programs, torch_files
from tensorkeep.foreign.archive import Archive
from tensorkeep.foreign.failures import STRUCTURE_ALLOWANCE, TENSOR_ALLOWANCE, Unsupported, check_inflation, reading
from tensorkeep.foreign.open_file import FileValue, OpenFile
from tensorkeep.foreign.regions import Stream
from tensorkeep.values.config import read_json_object

_NEVER_WRITTEN = {
    rb"\0+\Z": "begins with zeros, as a file does after a crash or an unfinished download",
    rb"\Z": "is empty, as a file is when its save or download was interrupted",
}
_OTHER_FILES = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|body)": "is a web page: the download probably failed",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed. Unpack it first",
    rb"\x89HDF": "is an HDF5 file, as Keras writes, which tensorkeep does not read",
    rb"GGUF": "is a GGUF file, which tensorkeep does not read",
}
"""How files begin that people mistake for checkpoints, and what to tell them."""
_OLD_PICKLE = re.compile(rb"\(*([dl]p[01]\n|[}\]]q[\0\1]|c[\w.]+\n\w+\n[pq])")
"""Before protocol 2, a pickle has no signature. This is how one begins that holds a dict, a list or an instance."""
_FORMAT_PROBE_BYTES = 512
_MAX_ALLOWANCE = 1 << 28
"""Only inflating shows how large the content is, and a larger allowance would make a refusal slow."""


def has_checkpoint_format(data: Bytes) -> bool:
    """Whether to take the file for a checkpoint when nobody has named it. A lone array is more often a result."""
    return _format_of(bytes(data[:_FORMAT_PROBE_BYTES])) in ("zip", "safetensors", "tar", "pickle")


def is_recognised(data: Bytes) -> bool:
    """Whether `read_file` can tell what the file is, be that a checkpoint or something that is mistaken for one."""
    start = bytes(data[:_FORMAT_PROBE_BYTES])
    return _format_of(start) is not None or any(re.match(pattern, start) for pattern in _NEVER_WRITTEN | _OTHER_FILES)


def is_gzipped_checkpoint(data: Bytes, place: str) -> bool:
    if not is_gzipped(data):
        return False
    try:
        with reading(place):
            return has_checkpoint_format(memoryview(inflate_start(data, _FORMAT_PROBE_BYTES)))
    except DamagedError:
        return True  # So it is reported when it is read.


def _format_of(start: bytes) -> str | None:
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start[8:9] == b"{" and start[5:8] == b"\0\0\0":  # The header's length is followed by its JSON.
        return "safetensors"
    if start[257:262] == b"ustar":
        return "tar"
    # A binary pickle begins with its protocol. In a text pickle from torch, torch's magic number comes first.
    if re.match(rb"\x80[\x02-\x05]|L119547037146038801333356L", start):
        return "pickle"
    return "old pickle" if _OLD_PICKLE.match(start) else None


def read_file(data: Bytes, place: str, location: str = "", *, in_ranges: bool = False) -> FileValue:
    """Read a file of any known format."""
    file = OpenFile(place, len(data), _read_any_format, location, in_ranges)
    with reading(place):
        if is_gzipped(data):
            data = _unpacked(data, place)
    return FileValue(_read_any_format(data, place, file), [file])


def _unpacked(data: Bytes, place: str) -> Bytes:
    start = inflate_start(data, _FORMAT_PROBE_BYTES)
    if is_single_file(start):
        raise Unsupported("is a file of tensorkeep's that gzip has packed. Unpack it first")
    return inflate(data, _allowance(_known_format(start, f"{place}, once unpacked,")))


def _allowance(format_name: str) -> int:
    """Return how far a file may inflate. A tar or a pickle gets less, since all of it may have to be parsed."""
    return TENSOR_ALLOWANCE if format_name in ("zip", "safetensors", "npy") else STRUCTURE_ALLOWANCE


def _known_format(start: bytes, place: str) -> str:
    """Return the format, or say what the file is instead."""
    format_name = _format_of(start)
    if format_name is not None:
        return format_name
    for pattern, cause in _NEVER_WRITTEN.items():
        if re.match(pattern, start):
            raise DamagedError(f"{place} {cause}.")
    for pattern, cause in _OTHER_FILES.items():
        if re.match(pattern, start):
            raise Unsupported(cause)
    raise Unsupported(f"is in no format that tensorkeep knows. It begins {start[:24]!r}")


def _read_any_format(data: Bytes, place: str, file: OpenFile) -> Any:
    with reading(place):
        format_name = _known_format(bytes(data[:_FORMAT_PROBE_BYTES]), place)
        check_inflation(len(data), file.size, _allowance(format_name))
        match format_name:
            case "zip":
                return _read_archive(Archive(data, place, file.size, file.in_ranges), file)
            case "safetensors":
                return array_files.read_safetensors(data, place, file)
            case "npy":
                return array_files.read_npy(data, file)
            case "tar":
                return torch_files.read_tar(data, file)
            case _:
                return torch_files.read_pickles(data, file)


def _read_archive(archive: Archive, file: OpenFile) -> Any:
    folder = archive.folder_with("data.pkl")
    if folder is not None:
        return torch_files.read_zip(archive, folder, file)
    if exported_programs.is_exported_program(archive):
        return exported_programs.read_exported_program(archive, file)
    if all(name.endswith(".npy") for name in archive.names):
        return array_files.read_npz(archive, file)
    if not file.depth and is_saved_agent(archive):
        return read_saved_agent(archive, file)
    raise Unsupported("is a zip archive, but not torch's, NumPy's or stable-baselines'. Unpack it first")


def is_gzipped(data: Bytes) -> bool:
    return bytes(data[:2]) == b"\x1f\x8b"


def inflate_start(data: Bytes, size: int) -> bytes:
    with gzip.GzipFile(fileobj=Stream(data)) as packed:
        return packed.read(size)


def inflate(data: Bytes, allowance: int) -> memoryview:
    """Inflate into a temporary file, because readers jump about and gzip can only be read from its start.

    The limit applies to every beginning of the file, so the rest of a large bomb does not put off its refusal.
    """
    stream = Stream(data)
    with gzip.GzipFile(fileobj=stream) as packed, tempfile.TemporaryFile() as spool:
        while chunk := packed.read(WINDOW):
            check_inflation(spool.tell() + len(chunk), stream.tell(), min(allowance, _MAX_ALLOWANCE))
            spool.write(chunk)
        spool.flush()
        return memoryview(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ))


def is_saved_agent(archive: Archive) -> bool:
    return "data" in archive and bool(_weight_files(archive))


def read_saved_agent(archive: Archive, file: OpenFile) -> dict[str, Any]:
    parts = {"data": read_json_object(archive.read("data"), f"data in {archive.place}")}
    for name in _weight_files(archive):
        parts[name.removesuffix(".pth")] = file.read_inner(archive.inner_file(name), name)
    return parts


def _weight_files(archive: Archive) -> list[str]:
    return [name for name in archive.names if name.endswith(".pth") or name == "parameters"]
