"""Join what each rank wrote into one index and one list of files."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from tensorkeep.blocks.index import ROW, DataFile, Root, Table, join_tables
from tensorkeep.blocks.seal import hexdigest
from tensorkeep.catalog.names import DATA
from tensorkeep.catalog.record import IndexFile, Part
from tensorkeep.storage.interface import Storage


class Contribution(msgspec.Struct):
    """One rank's work. The file ids in its table are positions in its own `files`."""

    table: Table
    files: list[DataFile]
    needs: dict[str, set[int]]
    """For each part, the files of the blocks that this rank placed for it."""
    finite: bool
    compressed: bool


def merge_files(contributions: Sequence[Contribution]) -> tuple[list[DataFile], list[Table], dict[str, set[int]]]:
    ids: dict[DataFile, int] = {}
    tables = []
    needs: dict[str, set[int]] = defaultdict(set)
    for contribution in contributions:
        renumbered = [ids.setdefault(file, len(ids)) for file in contribution.files]
        tables.append(contribution.table._replace(rows=_renumber(contribution.table.rows, renumbered)))
        for part, files in contribution.needs.items():
            needs[part].update(renumbered[file] for file in files)
    return list(ids), tables, needs


def write_index(storage: Storage, stem: str, root: Root, tables: Sequence[Table]) -> IndexFile:
    extents, chunks = join_tables(tables)
    text = msgspec.json.encode(msgspec.structs.replace(root, tables=extents))
    storage.write(f"{DATA}/{stem}.index", lambda: [*chunks, text])
    before = sum(map(len, chunks))
    return IndexFile(f"{stem}.index", before + len(text), before, hexdigest(text))


def describe_parts(sizes: dict[str, int], needs: dict[str, set[int]]) -> dict[str, Part]:
    return {part: Part(nbytes, sorted(needs.get(part, ()))) for part, nbytes in sizes.items()}


def _renumber(rows: bytes, ids: list[int]) -> bytes:
    if ids == list(range(len(ids))):
        return rows
    import numpy as np

    table = np.frombuffer(rows, [("hash", "V16"), ("file", "<u4"), ("rest", f"V{ROW.size - 20}")]).copy()
    table["file"] = np.array(ids)[table["file"]]
    return table.tobytes()
