"""Copy checkpoints into a run."""

from collections.abc import Collection

from tensorkeep.blocks.contents import Progress, StoredBytes
from tensorkeep.blocks.payload import Draft, Payload
from tensorkeep.blocks.tree import arrays, dict_node, fields
from tensorkeep.catalog import mirroring
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.copy import Copier
from tensorkeep.catalog.likeness import copied_parts, copy_further_pins, summary_of_copy
from tensorkeep.catalog.record import Record
from tensorkeep.catalog.writer import Writer
from tensorkeep.errors import CheckpointError, NotFoundError, choices
from tensorkeep.sources.resolve import explained
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.interface import Storage


def copy_into(
    target: Storage,
    checkpoints: list[InRun],
    whole_run: Catalog | None,
    parts: Collection[str] | None,
    compress: bool,
    progress: Progress,
) -> tuple[list[Record], list[InRun]]:
    """Returns the new records, and the checkpoints that were there already."""
    present = dict.fromkeys(part for opened in checkpoints for part in opened.parts)
    if unknown := [part for part in parts or () if part not in present]:
        raise NotFoundError(f"The source has no part {choices(unknown)}. It has: {choices(present)}.")
    writer = Writer(target, compress=compress)
    copier, catalog = Copier(writer.committer), writer.committer.take_over()
    # A whole run keeps its order and its rollbacks, unless the target has a history of its own.
    in_order = whole_run is not None and all(mirroring.has_held(whole_run, e.record) for e in catalog.entries())
    there = catalog.removed_entries() + catalog.entries() if whole_run else catalog.entries()[-1:]
    held = {entry.record.save_id: entry for entry in there}

    def copy(opened: InRun) -> Record:
        if compress:
            return _rewrite(writer, opened, parts, in_order, progress)
        return copier.copy(opened.storage, opened.entry, in_order=in_order, parts=parts, progress=progress)

    records, skipped = [], []
    for opened in checkpoints:
        found = held.get(opened.entry.record.save_id)
        wanted = {part for part in opened.parts if parts is None or part in parts}
        if found and (found.thinned or wanted <= set(found.parts)) and not (compress and not found.record.requires):
            skipped.append(opened)
            progress(sum(opened.entry.sizes().values()))
        else:
            records.append(explained(opened, copy))
    return records, skipped


def _rewrite(
    writer: Writer, opened: InRun, parts: Collection[str] | None, in_order: bool, progress: Progress
) -> Record:
    """Block by block, since compressed files are not the source's."""
    entry, contents, catalog = opened.entry, opened.contents, writer.committer.catalog
    if entry.record.ranks > 1:
        raise CheckpointError(
            f"{opened.source} was saved by several ranks, and cannot be compressed now. "
            "Copy it as it is, or save with compress=True."
        )
    tree = dict_node({part: fields(contents.tree)[part] for part in copied_parts(entry, parts)})
    payloads = {}
    for array in arrays(tree):
        array.shard = None
        data, hashes = StoredBytes(contents, array), contents.hashes(array)
        payloads[array] = Payload(data, array.dtype, private=True, hashes=hashes)
    summary, parent = summary_of_copy(opened.storage, entry, catalog, in_order=in_order)
    # Raw blocks of the record before would be borrowed, and stay raw.
    before = catalog.refresh().head
    record = writer.save(Draft(tree, payloads), summary, parent, full=not (before and before.requires))
    copy_further_pins(entry, record, catalog)
    progress(sum(entry.sizes().values()))
    return record
