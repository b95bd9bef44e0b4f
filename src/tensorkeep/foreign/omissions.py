"""Compare the tensor data that files hold with what their value holds, so that none is left out in silence."""

from typing import NamedTuple

from tensorkeep.blocks.payload import Draft
from tensorkeep.errors import StateWarning, warn
from tensorkeep.foreign.lazy import ForeignEncoder
from tensorkeep.foreign.open_file import FileValue, OpenFile
from tensorkeep.messages import choices, format_size


class Omission(NamedTuple):
    """The tensor data of one file that is not in the result."""

    file: OpenFile
    names: list[str]
    nbytes: int

    def describe(self) -> str:
        total = sum(len(storage.data) for storage in self.file.storages)
        sizes = f"{format_size(self.nbytes)} of the {format_size(total)}"
        return f"{sizes} of tensor data in {self.file.place} ({choices(self.names, 8)})"

    def warning(self) -> StateWarning:
        return StateWarning(
            f"The result leaves out {self.describe()}. If you need that, load the file with the tool that wrote it."
        )


def warn_of_left_out(read: FileValue) -> None:
    for what in read.left_out:
        warn(StateWarning(f"The result leaves out {what}."))


def draft_with_omissions(read: FileValue) -> tuple[Draft, list[Omission]]:
    """Encode the value. A storage counts as present if any tensor is a view of it, as a slice of a larger one is."""
    encoder = ForeignEncoder()
    draft = encoder.draft(read.value)
    omissions = []
    for file in read.files:
        absent = [storage for storage in file.storages if storage not in encoder.storages and len(storage.data)]
        if absent:
            names = dict.fromkeys(file.storages[storage]() for storage in absent)
            omissions.append(Omission(file, list(names), sum(len(storage.data) for storage in absent)))
    return draft, omissions
