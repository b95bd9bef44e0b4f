import contextlib
import inspect
import textwrap

import pytest
from simulation.disk import SimulatedFolder
from simulation.soak import play
from simulation.world import World, small_scale

from tensorkeep.catalog import annotate, names, prune, retention, sweep
from tensorkeep.catalog.borrow import Lender
from tensorkeep.catalog.commit import Committer
from tensorkeep.catalog.copy import Copier
from tensorkeep.catalog.writer import _Save


def test_seeded_interleavings_with_crashes_errors_and_power_cuts():
    assert play(range(1500)) == 1500


@pytest.mark.parametrize("fault", ["crash", "error", "power"])
def test_a_fault_at_every_single_operation(fault):
    with small_scale():
        for seed in range(2):
            operations = World(seed, (0, None)).play()
            assert operations > 100
            for operation in range(1, operations + 1):
                World(seed, (operation, fault)).play()


WEAKENINGS = {
    "no sync of a data file": (SimulatedFolder.write, "self._sync_file(inode)", "pass"),
    "no sync of a record or note": (SimulatedFolder.publish, "self._sync_file(inode)", "pass"),
    "no sync of the data folder": (_Save._assemble, "self.storage.sync(DATA)", "pass"),
    "no sync of another rank's files": (_Save._write, "self.storage.sync(DATA)", "pass"),
    "no sync of a copy's data folder": (Copier.copy, "self.target.sync(DATA)", "pass"),
    "no sync after the commit": (Committer.commit, "self.storage.sync(RECORDS)", "pass"),
    "no sync of listed records": (sweep.settle, "catalog.storage.sync(RECORDS)", "pass"),
    "no sync of listed notes": (sweep.settle, "catalog.storage.sync(NOTES)", "pass"),
    "no sync of a prune's removals": (prune.prune, "catalog.storage.sync(NOTES)", "pass"),
    "no sync of a note": (annotate.write_note, "storage.sync(NOTES)", "pass"),
    "no sync before a note": (annotate._current, "catalog.storage.sync(RECORDS)", "pass"),
    "no sync before rm": (annotate.remove, "catalog.storage.sync(RECORDS)", "pass"),
    "no sync after rm": (annotate.remove, "catalog.storage.sync(NOTES)", "pass"),
    "1: ids repeat": (names.random_id, "os.urandom(16).hex()", "'0' * 32"),
    "2: a record may be replaced": (SimulatedFolder._name, "if self._key(name) in self.disk.live", "if False"),
    "2: rank 0 commits unheard": (
        _Save.run,
        "from_leader(team, lambda: s",
        "(lambda commit: record if team.rank else commit())(lambda: s",
    ),
    "3: a taken number counts as ours": (Committer.commit, "if not created and", "if False and"),
    "3: a failed commit deletes its files": (
        Committer.commit,
        "holder = self",
        "discard(self.storage, ticket); holder = self",
    ),
    "4: borrowing from older records": (Lender.wrote, "= blocks,", "= self.blocks | blocks,"),
    "5: the newest whole one may go": (retention.judge, "in whole[-1:]", "in ()"),
    "5: pins do not bind": (retention.judge, "if entry.pins or entry.protected", "if False"),
    "6: the highest record's files may go": (sweep.garbage, "catalog.head.sizes() if catalog.head else ()", "()"),
    "6: a missing record protects nothing": (sweep.garbage, "protected_up_to(catalog)", "0"),
    "6: files past the highest record may go": (sweep.garbage, "<= catalog.highest", "<= 10**9"),
    "6: nothing is swept": (sweep.garbage, "protected_up_to(catalog)", "10**9"),
}


@contextlib.contextmanager
def weakened(function, old, new):
    source, original, scope = textwrap.dedent(inspect.getsource(function)), function.__code__, {}
    assert source.count(old) == 1
    exec(source.replace(old, new), function.__globals__, scope)
    function.__code__ = scope[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = original


@pytest.mark.parametrize("weakening", WEAKENINGS.values(), ids=WEAKENINGS)
def test_the_simulation_turns_red(weakening):
    with weakened(*weakening), pytest.raises(AssertionError, match=r"schedule \d+: (Assertion|Conflict)Error"):
        play(range(8000))
