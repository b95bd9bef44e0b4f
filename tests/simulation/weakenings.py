"""Ways to break one sync or one rule of docs/format.md. The simulation must notice each.

Most are made at the simulated disk or wire, and the rest by replacing one small decision of the real code.
"""

import contextlib
import copy
import dataclasses
from unittest import mock

import greenlet
import msgspec
from simulation import accidents
from simulation.cluster import SimulatedPeers
from simulation.disk import SimulatedFolder
from simulation.wire import SimulatedChannel

from tensorkeep.catalog import commit, garbage, lost, notes, retention, spread
from tensorkeep.catalog.spread import SpreadFolder
from tensorkeep.copies import machines
from tensorkeep.format.index import Extent
from tensorkeep.format.record import Part
from tensorkeep.storage import peers
from tensorkeep.writing import indexing
from tensorkeep.writing.writer import Writer


def around(owner, name, wrapper):
    """`wrapper` takes the real function, and then its arguments."""
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *arguments, **options: wrapper(real, *arguments, **options))


@dataclasses.dataclass
class Sync:
    """The sync of a folder, as the disk sees it."""

    role: str
    location: str
    machine: int
    folder: str
    after: str
    """What this actor did last, such as `publish notes/00000001.removed` or `sync checkpoints`."""


@contextlib.contextmanager
def without_syncs(folder, is_skipped):
    def remembering(operation):
        def call(real, storage, name, *arguments):
            result = real(storage, name, *arguments)
            greenlet.getcurrent().last = f"{operation} {name}"
            return result

        return around(SimulatedFolder, operation, call)

    def sync(real, storage, name):
        actor = greenlet.getcurrent()
        role, last = getattr(actor, "role", ""), getattr(actor, "last", "")
        if name != folder or not is_skipped(Sync(role, storage.location, storage.machine, name, last)):
            real(storage, name)

    with around(SimulatedFolder, "sync", sync), remembering("sync"), remembering("publish"), remembering("names"):
        yield


def without_file_syncs(*suffixes):
    def sync(real, storage, name, inode):
        if not name.endswith(suffixes):
            real(storage, name, inode)

    return around(SimulatedFolder, "_sync_file", sync)


def replacing_a_taken_name(publish, storage, name, data, temporary):
    storage.disk.live.pop(storage._key(name), None)
    return publish(storage, name, data, temporary)


def deleting_after_a_failure(publish, storage, name, data, temporary):
    try:
        return publish(storage, name, data, temporary)
    except OSError:
        for file in storage.names("data"):
            if f"data/{file}".startswith(temporary.removesuffix(".tmp")):
                storage.delete(f"data/{file}")
        raise


def not_waiting_to_commit(offer_of, channel, rank):
    """Once rank 0 has the other's table, it takes for granted that the other is still there."""
    if vars(channel).pop("has_table", False):
        channel.wire.is_unheard = True
        return None
    if vars(channel.wire).pop("is_unheard", False):  # This is the message that it did not wait for.
        offer_of(channel, rank)
    match offer := offer_of(channel, rank):
        case [(Extent(), _)]:
            channel.has_table = True
    return offer


def without_folder_syncs(repair_run, run, copies):
    run.storage = copy.copy(run.storage)
    run.storage.sync = lambda folder: None
    return repair_run(run, copies)


def in_place(put, storage, name, chunks, overwrite):
    data = b"".join(chunks())
    storage.delete(name)
    storage.write(name, lambda: [data])
    storage.sync(name.partition("/")[0])


def remembering_older_blocks(remember, writer, record, blocks, *others):
    remember(writer, record, [*writer.last_written.by_hash.values(), *blocks], *others)


def naming_only_own_files(finish, *arguments):
    record = finish(*arguments)
    parts = {name: Part(part.nbytes, part.files[-1:]) for name, part in record.parts.items()}
    return msgspec.structs.replace(record, parts=parts) if record.uses("delta") else record


PRUNERS = ("writer", "pruner", "copier")

WEAKENINGS = {
    "no sync of a data file": without_file_syncs(".safetensors", ".index"),
    "no sync of a record or note": without_file_syncs(".tmp"),
    "no sync of the data folder": without_syncs("data", lambda sync: (sync.location, sync.machine) == ("run", 0)),
    "no sync of another rank's files": without_syncs("data", lambda sync: sync.machine == 1),
    "no sync of a copy's data folder": without_syncs("data", lambda sync: sync.location == "mirror"),
    "no sync after the commit": without_syncs("checkpoints", lambda sync: sync.after.endswith(".json")),
    "no sync of listed records": without_syncs(
        "checkpoints", lambda sync: sync.role in PRUNERS and sync.after.startswith("names notes")
    ),
    "no sync of the record that a writer goes on from": without_syncs(
        "checkpoints", lambda sync: sync.after == "names data"
    ),
    "no sync after a repair": around(accidents, "repair_run", without_folder_syncs),
    "a repair writes in place": around(SimulatedFolder, "put", in_place),
    "saves go on above lost records": mock.patch.object(lost.LostRecords, "require_none_above", lambda self: None),
    "no sync of listed notes": without_syncs("notes", lambda sync: sync.after == "sync checkpoints"),
    "no sync of a prune's removals": without_syncs(
        "notes", lambda sync: sync.role in PRUNERS and sync.after.endswith(".removed")
    ),
    "no sync of a note": without_syncs("notes", lambda sync: sync.after.endswith(".note")),
    "no sync before a note": without_syncs("checkpoints", lambda sync: sync.role == "pinner"),
    "no sync before rm": without_syncs("checkpoints", lambda sync: sync.role == "remover"),
    "no sync after rm": without_syncs("notes", lambda sync: sync.role == "remover"),
    "1: ids repeat": mock.patch.object(commit, "random_id", lambda: "0" * 32),
    "2: a record may be replaced": around(SimulatedFolder, "publish", replacing_a_taken_name),
    "2: rank 0 commits unheard": around(SimulatedChannel, "_offer_of", not_waiting_to_commit),
    "3: a taken number counts as ours": around(SimulatedFolder, "publish", lambda real, *call: real(*call) or True),
    "3: a failed commit deletes its files": around(SimulatedFolder, "publish", deleting_after_a_failure),
    "4: borrowing from older records": around(Writer, "remember", remembering_older_blocks),
    "4: a part does not name its chain's files": around(indexing, "finish", naming_only_own_files),
    "5: the newest whole one may go": mock.patch.object(retention, "newest_resumable", lambda entries: None),
    "5: pins do not bind": mock.patch.object(retention, "is_held", lambda entry: False),
    "5: a prune does not take its turn": mock.patch.object(notes, "_claim_removal", lambda *_: True),
    "5: a line that was left may go": mock.patch.object(retention, "lines_left_behind", lambda *_: []),
    "5: earlier rules do not bind": mock.patch.object(retention.Rules, "saved_under", lambda rules, _: rules.today),
    "a note has no spare to repair it from": mock.patch.object(notes, "_write_spare", lambda *_: None),
    "a record has no spare to show its loss before a repair": mock.patch.object(
        commit.Committer, "_write_spare", lambda *_: None
    ),
    "6: the highest record's files may go": mock.patch.object(garbage, "files_on_loan", lambda catalog: set()),
    "6: a missing record protects nothing": mock.patch.object(garbage, "protected_up_to", lambda catalog: 0),
    "6: files past the highest record may go": around(
        garbage, "collectable_numbers", lambda real, catalog: range(real(catalog).start, 10**9)
    ),
    "6: no garbage is collected": mock.patch.object(garbage, "collectable_numbers", lambda catalog: range(0)),
}


def doing_nothing(owner, name):
    return mock.patch.object(owner, name, lambda *_, **__: None)


def with_one_copy_fewer(replicate, run, *arguments, **options):
    with mock.patch.object(run.peers, "copies", run.peers.copies - 1):
        replicate(run, *arguments, **options)


def unverified(link, machine, name, offset, buffers):
    link._ask(machine, peers._read, (name, offset, sum(map(len, buffers))), buffers)


def only_on_rank_0(real, run, folder, durably):
    return None if folder == "checkpoints" else real(run, folder, durably)


ON_MACHINES = {
    "one copy too few": around(SpreadFolder, "replicate", with_one_copy_fewer),
    "a copy is not verified on arrival": mock.patch.object(SimulatedPeers, "read_into", unverified),
    "a new machine gets no records": around(SpreadFolder, "_level", only_on_rank_0),
    "a failed commit is not taken back": doing_nothing(spread, "_withdraw"),
    "only rank 0 deletes": doing_nothing(SpreadFolder, "_delete_everywhere"),
    "histories are mixed": doing_nothing(machines, "_leave_history"),
    "the longest history wins": mock.patch.object(machines, "_precedence", lambda _, history: history.head.number),
    "an old history never wins": around(machines, "_precedence", lambda real, *call: real(*call)[1:]),
    "a returning machine's removals count": doing_nothing(machines, "_forget_notes"),
}
RARELY_NOTICED = {
    "a commit takes its files for granted": doing_nothing(SpreadFolder, "require"),
    "a peer does not sync its records": around(spread, "_listing_unless", lambda real, *call: real(*call[:3], False)),
    "a lost machine's copies are not made again": doing_nothing(machines, "_restore_copies"),
    "begun copies stay": doing_nothing(SimulatedFolder, "discard_unfinished"),
}
"""More of those, which it takes about a hundred schedules to notice."""
