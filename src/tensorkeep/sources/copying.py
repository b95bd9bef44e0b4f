"""Copy checkpoints into a run."""

from collections.abc import Collection

import msgspec

from tensorkeep.blocks.contents import Progress, StoredBytes
from tensorkeep.blocks.payload import Draft, Payload
from tensorkeep.blocks.tree import arrays, dict_node, fields
from tensorkeep.catalog import annotate, mirroring
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.copy import Copier
from tensorkeep.catalog.record import Origin, Record, is_reserved, store_metrics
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
    if unknown := [part for part in parts or () if not any(part in opened.parts for opened in checkpoints)]:
        raise NotFoundError(
            f"{checkpoints[-1].source} has no part {choices(unknown)}. It has: {choices(checkpoints[-1].parts)}."
        )
    writer = Writer(target, compress=compress)
    copier, catalog = Copier(writer.committer), writer.committer.take_over()
    # A whole run keeps its order and its rollbacks, unless the target has a history of its own.
    in_order = (
        whole_run is not None
        and not compress
        and all(mirroring.has_held(whole_run, e.record) for e in catalog.entries())
    )
    there = catalog.entries() + catalog.removed_entries() if whole_run else catalog.entries()[-1:]
    held = {entry.record.save_id: entry for entry in there}
    records, skipped = [], []
    for opened in checkpoints:
        copy = held.get(opened.entry.record.save_id)
        wanted = {part for part in opened.parts if parts is None or part in parts}
        if copy and (copy.thinned or wanted <= set(copy.parts)) and not (compress and not copy.record.requires):
            skipped.append(opened)
            progress(sum(opened.entry.sizes().values()))
        elif compress:
            records.append(explained(opened, lambda opened: _rewrite(writer, opened, parts, progress)))
        else:
            records.append(
                explained(
                    opened, lambda o: copier.copy(o.storage, o.entry, in_order=in_order, parts=parts, progress=progress)
                )
            )
    return records, skipped


def _rewrite(writer: Writer, opened: InRun, parts: Collection[str] | None, progress: Progress) -> Record:
    """Block by block, since compressed files are not the source's."""
    entry, contents = opened.entry, opened.contents
    if entry.record.ranks > 1:
        raise CheckpointError(
            f"{opened.source} was saved by several ranks, and cannot be compressed now. "
            "Copy it as it is, or save with compress=True."
        )
    kept = [part for part in entry.parts if parts is None or part in parts or is_reserved(part)]
    tree = dict_node({part: fields(contents.tree)[part] for part in kept})
    payloads = {}
    for array in arrays(tree):
        array.shard = None
        payloads[array] = Payload(
            StoredBytes(contents, array), array.dtype, private=True, hashes=contents.hashes(array)
        )
    old = entry.record
    origin = (
        None
        if writer.storage.identity == opened.storage.identity
        else old.origin or Origin(old.number, old.id, old.continues)
    )
    summary = Record(
        step=old.step, time=old.time, metrics=store_metrics(entry.metrics), pin=next(iter(entry.pins), None)
    )
    summary = msgspec.structs.replace(
        summary, finite=old.finite, thinned=entry.thinned, policy=old.policy, origin=origin
    )
    catalog = writer.committer.catalog.refresh()
    earlier = [other.record for other in catalog.entries() if other.record.step <= old.step]
    # Raw blocks of the record before would be borrowed, and stay raw.
    record = writer.save(
        Draft(tree, payloads), summary, next(reversed(earlier), None), full=not (catalog.head and catalog.head.requires)
    )
    for pin in entry.pins[1:]:
        annotate.pin(catalog, record.number, pin)
    progress(sum(entry.sizes().values()))
    return record
