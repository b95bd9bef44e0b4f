"""From a record to the checkpoint's contents."""

from tensorkeep.blocks.fetch import Fetcher
from tensorkeep.blocks.index import Index, Root
from tensorkeep.blocks.reader import BlockContents
from tensorkeep.blocks.seal import MAX_JSON_BYTES, hexdigest, parse_json
from tensorkeep.catalog.names import DATA
from tensorkeep.catalog.record import Record
from tensorkeep.errors import CheckpointError, DamagedError
from tensorkeep.storage.interface import Storage, read_range


def run_fetcher(storage: Storage) -> Fetcher:
    return Fetcher(storage, f"{DATA}/")


def source_name(storage: Storage, number: int) -> str:
    return f"{storage.location}@#{number}"


def open_record(record: Record, fetcher: Fetcher, rank: int = 0, place: str | None = None) -> BlockContents:
    """Reads the root, and no weights. A rank that the checkpoint lacks gets rank 0's view."""
    storage, index = fetcher.storage, record.index
    assert index is not None
    place, name = place or source_name(storage, record.number), f"{DATA}/{index.name}"

    def damaged(cause: str) -> DamagedError:
        return DamagedError(f"{place} is damaged: its index, {name}, {cause}")

    def fetch(offset: int, length: int, *, check_size: bool = False) -> bytes:
        try:
            if check_size and (size := storage.size(name)) != index.size:
                raise damaged(f"has {size} bytes of {index.size}")
            if not 0 <= length <= min(index.size - offset, MAX_JSON_BYTES):
                raise damaged("declares a section past its end, or past the limit of 1 GiB")
            return bytes(read_range(storage, name, offset, length))
        except (FileNotFoundError, EOFError):
            raise damaged("is missing") from None
        except OSError as error:
            raise CheckpointError(f"Could not read {place}: {error}") from error

    text = fetch(index.root, index.size - index.root, check_size=True)
    if hexdigest(text) != index.hash:
        raise damaged("does not match its hash")
    root = parse_json(text, Root, f"the index of {place}")
    return BlockContents(Index(root, record.files, fetch, place, rank if rank < record.ranks else 0), fetcher)
