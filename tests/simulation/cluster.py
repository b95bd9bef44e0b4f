"""One job after another, on machines with disks of their own that die, are wiped, fill up, go away and come back.

A machine is *gone* if it has been wiped or left out since the last moment at which the run was known to be on all
machines of a job. Fewer than `copies` are ever gone, except in the last act.
"""

import contextlib
import copy
import errno
import pickle
import random
from unittest import mock

from simulation.disk import Disk, SimulatedFolder
from simulation.world import POLICIES, Killed, content, draft_of, read_parts, small_scale

from tensorkeep.catalog import annotate
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.lost import find_lost
from tensorkeep.catalog.notes import remove
from tensorkeep.catalog.prune import prune
from tensorkeep.catalog.retention import Rules
from tensorkeep.catalog.spread import SpreadFolder
from tensorkeep.copies import machines
from tensorkeep.errors import CheckpointError, DamagedError
from tensorkeep.format import names
from tensorkeep.format.record import Record
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.peers import LostMachineError, Machine, Peers, WithBytes
from tensorkeep.writing.writer import Writer

FAULTS = ["kill", "power", "wipe", "empty", "cut", "error", "full"]
"""`wipe` replaces a machine and so ends the job. `empty` clears a folder under a job that lives on."""


@contextlib.contextmanager
def without_threads():
    with (
        small_scale(),
        mock.patch.multiple("tensorkeep.catalog.spread", _FILES_AT_ONCE=1, _MACHINES_AT_ONCE=1),
        mock.patch.object(machines, "logger"),
    ):
        yield


class OwnDisk(SimulatedFolder):
    is_full = False

    def __init__(self, chance):
        super().__init__(Disk(chance), "run")

    def wipe(self):
        self.disk.live, self.disk.durable = {}, {}

    def clone(self):
        clone = OwnDisk(self.disk.chance)
        clone.disk.live = {key: copy.copy(inode) for key, inode in self.disk.live.items()}
        clone.disk.durable, clone.disk.makers = dict(clone.disk.live), dict(self.disk.makers)
        return clone

    def overwrite(self, name, data):
        pass

    def _sync_file(self, name, inode):
        if self.is_full and inode.data:
            inode.data = inode.data[:1]
            raise OSError(errno.ENOSPC, "simulated")
        super()._sync_file(name, inode)


class SimulatedPeers(Peers):
    def __init__(self, job, own, disk):
        super().__init__([Machine("host", rank) for rank in range(len(job.disks))], own, own, disk, job.copies)
        self.job = job

    def _ask(self, machine, task, arguments, into=(), patient=False):
        """A link may break before the request or before the answer, and a bit may flip on the way."""
        self._require_link(machine)
        result = task(self.job.views[machine].peers, *pickle.loads(pickle.dumps(arguments)))
        self._require_link(machine)
        if isinstance(result, WithBytes):
            result, data = result
            if self.job.is_noisy():
                data[0] ^= 1
            for buffer in into:
                buffer[:], data = data[: len(buffer)], data[len(buffer) :]
        return result

    def _require_link(self, machine):
        self.job.disks[machine].disk.pause()
        if self.job.cut_off in (machine, self.own):
            self.lost[machine] = "a machine does not answer"
            raise LostMachineError(self.lost[machine])


class Job:
    """Rank 0's writer stands for all ranks: any machine may write a file. `World` has the ranks' exchanges."""

    def __init__(self, cluster, disks):
        self.cluster, self.disks, self.copies = cluster, disks, cluster.copies
        self.cut_off, self.faults = None, set()
        self.views = [SpreadFolder(disk) for disk in disks]
        for own, view in enumerate(self.views):
            view.join(SimulatedPeers(self, own, view.disk))
        self.run, self._has_flipped = self.views[0], False
        self.run.write = self._write_anywhere
        self.writer = Writer(self.run, delta=cluster.delta)
        self.catalog, self.parent = self.writer.committer.catalog, None

    def _write_anywhere(self, name, *arguments):
        view = self.cluster.chance.choice(self.views) if name.endswith(".safetensors") else self.run
        view.disk.write(name, *arguments)
        if view is not self.run:
            view.sync("data")

    def is_noisy(self):
        self._has_flipped = not self._has_flipped and self.cluster.chance.random() < 0.05
        return self._has_flipped

    def resume(self):
        """The newest checkpoint that can be read, on any machine."""
        for entry in reversed(self.writer.committer.take_over().entries()):
            with contextlib.suppress(DamagedError):
                if not entry.thinned:
                    found = read_parts(InRun(self.cluster.chance.choice(self.views), entry))
                    assert found.items() <= content(entry.record.step).items(), "a resume has read other bytes"
                    self.parent = entry.record
                    break
        return self.parent

    def save(self, step, time):
        summary = Record(step=step, time=time, policy=self.cluster.policy)
        draft = draft_of(content(step), ["base", "model", "optimizer", *self.cluster.delta])
        self.parent = self.writer.write(draft, summary, self.parent)
        return self.parent

    def prune(self):
        prune(self.catalog, Rules(self.cluster.policy))


class Cluster:
    """`fault` is (operation, one of `FAULTS`), in place of the seeded ones."""

    def __init__(self, seed, fault=None):
        self.chance, self.fault = random.Random(seed), fault
        names.os.urandom = random.Random(seed).randbytes
        self.copies = 3 if seed % 4 == 3 else 2
        self.policy, self.delta = self.chance.choice(POLICIES), ["weights"] if seed % 3 == 1 else []
        self.level = [OwnDisk(self.chance) for _ in range(self.copies + self.chance.randrange(3))]
        """The machines that are known to hold the run."""
        self.wiped, self.away = [], []
        self.operations = self.step = 0
        self.saved, self.pinned = [], []

    def play(self):
        for _ in range(2 if self.fault else 5):
            disks = self.allocate()
            with self.faults(job := Job(self, disks)):
                self.train(job)
            self.check([disk.clone() for disk in self.allocate()])
            if self.saved and self.chance.random() < 0.3:
                self.stray()
        self.finish()
        self.lose_too_much()
        return self.operations

    def allocate(self):
        """As many machines as may be are missing, or fewer. Others are new or back, and the ranks move."""
        sound = [disk for disk in self.level if disk not in self.wiped]
        spare = self.copies - 1 - len(self.wiped)
        disks = self.chance.sample(sound, len(sound) - self.chance.choice([0, spare, self.chance.randint(0, spare)]))
        disks += [disk for disk in self.wiped + self.away if self.chance.random() < 0.5][:2]
        while len(disks) < self.copies or (len(disks) < 4 and self.chance.random() < 0.4):
            disks.append(OwnDisk(self.chance))
        return self.chance.sample(disks, len(disks))

    def train(self, job):
        self.away += [disk for disk in job.disks if disk not in self.level + self.away]
        machines.unite(job.run)
        if job.faults & {"empty", "full"}:  # Some copies may be lacking.
            return
        self.note_level(job)
        job.resume()
        for _ in range(self.chance.randint(0, 3) if not self.fault else 2):
            with contextlib.suppress(CheckpointError, OSError):
                self.step += 1
                self.saved.append(job.save(self.step, time=self.step))
                if self.chance.random() < 0.2:
                    entry = self.chance.choice(job.catalog.refresh().entries())
                    annotate.pin(job.catalog, entry.number, f"pin-{entry.record.id}")
                    self.pinned.append(entry.record)
            try:
                job.prune()
            except (CheckpointError, OSError):
                assert job.faults - {"full"} or self.policy.thin_to, "a full machine stops the prune that frees it"

    def note_level(self, job):
        self.away = [disk for disk in self.level + self.away if disk not in job.disks]
        self.level, self.wiped = job.disks, []

    @contextlib.contextmanager
    def faults(self, job):
        chance, is_dead = self.chance, False
        moments = [self.operations + chance.randrange(chance.choice([150, 600, 1500])) for _ in range(2)]
        planned = dict([self.fault] if self.fault else [(moment, chance.choice(FAULTS)) for moment in moments])

        def pause(disk):
            nonlocal is_dead
            self.operations += not is_dead
            fault = None if is_dead else planned.get(self.operations)
            victim = chance.choice([disk, chance.choice(job.disks)]) if fault else None
            job.faults |= {fault} - {None}
            if fault in ("wipe", "empty") and self.may_lose(victim, job):
                victim.wipe()
                self.wiped += [victim] * (victim in self.level and victim not in self.wiped)
            elif fault == "power":
                for one in chance.choice([[victim], job.disks]):
                    one.disk.cut_power()
            elif fault == "cut":
                job.cut_off = job.disks.index(victim)
            elif fault == "full":
                victim.is_full = True
            elif fault == "error":
                raise OSError(errno.EIO, "simulated")
            is_dead |= fault in ("kill", "power", "wipe")
            if is_dead:
                raise Killed

        for disk in job.disks:
            disk.disk.pause = lambda before_sync=False, disk=disk: pause(disk)
        with contextlib.suppress(Killed, CheckpointError, OSError):
            yield
        for disk in job.disks:
            disk.disk.pause, disk.is_full = lambda before_sync=False: None, False

    def may_lose(self, victim, job):
        gone = [disk for disk in self.level if disk in (victim, *self.wiped) or disk not in job.disks]
        return len(gone) < self.copies

    def stray(self):
        """A copy of a machine goes away, and is used for something else. It may come back in a later job."""
        disks = [disk.clone() for disk in self.level if disk not in self.wiped]
        job = Job(self, disks)
        machines.unite(job.run)
        parent = job.resume()
        if self.chance.random() < 0.5:
            for step in range(self.chance.randint(1, 3)):
                job.save(parent.step + step + 1, time=0)
                job.prune()
        else:
            remove(Catalog(disks[0]), self.chance.choice(job.catalog.entries()).number)
        # Until the run has moved on, what a user does on any one of its machines is meant for the run.
        self.train(own := Job(self, self.allocate()))
        self.step += 1
        self.saved.append(own.save(self.step, time=self.step))
        self.away.append(disks[0])

    def check(self, disks):
        """Start a job on these machines."""
        machines.unite((job := Job(self, disks)).run)
        resumed, catalog = job.resume(), job.catalog
        assert not find_lost(catalog) and not catalog.unreadable, "a record is lost or torn"
        if self.saved:
            assert resumed and resumed.step >= self.saved[-1].step, "the last reported save is not resumed"
        every = self.policy.keep_every
        milestones = [record for record in self.saved if every and record.step % every == 0]
        for record in self.saved:
            entry = catalog.entry(record.number)
            assert entry.record.id == record.id if entry else record.number in catalog.removed, "a save is lost"
            assert entry or record not in milestones, "a milestone is lost"
            assert (entry and entry.pins) or record not in self.pinned, "a reported pin is lost"
            try:
                assert not entry or read_parts(InRun(job.run, entry)).items() <= content(record.step).items()
            except DamagedError as error:
                raise AssertionError(f"a reported save is not whole: {error}") from None
        return job

    def finish(self):
        """After one undisturbed save, every machine holds what the rules keep, and nothing else."""
        job = self.check(self.allocate())
        self.saved.append(job.save(self.step + 1, time=self.step + 1))
        job.prune()
        entries, holders = job.catalog.refresh().entries(), job.run.list_data()
        needed = {name for entry in entries for name in entry.sizes()} | set(job.catalog.head.sizes())
        allowed = needed | {entry.record.spare_name for entry in entries}
        assert all(len(holders[name]) >= self.copies for name in job.parent.sizes()), "a file has too few copies"
        for disk in job.disks:
            assert set(disk.names("data")) <= allowed, "garbage stays"
            own = Catalog(disk).refresh().entries()
            assert [entry.record.id for entry in own] == [entry.record.id for entry in entries], "a machine differs"
        self.note_level(job)

    def lose_too_much(self):
        """One machine is left, and any that were away. What could be resumed on those alone still can."""
        left, returning = self.chance.choice(self.level), self.away[-3:]
        disks = self.chance.sample([left, OwnDisk(self.chance), *returning], 2 + len(returning))
        could_resume = any(self.is_whole_on(disk, disks) for disk in disks)
        machines.unite((job := Job(self, disks)).run)
        assert job.resume() or not could_resume, "the only whole checkpoint is gone"
        assert job.parent or job.catalog.entries(), "a restart would begin at step 0"

    def is_whole_on(self, disk, disks):
        files = {name: one.size(f"data/{name}") for one in disks for name in one.names("data")}
        catalog, others = Catalog(disk).refresh(), [Catalog(other).refresh() for other in disks]
        removed = {number for other in others if other.head == catalog.head for number in other.removed}
        entries = [entry for entry in catalog.entries() if entry.number not in removed]
        return any(not entry.thinned and entry.sizes().items() <= files.items() for entry in entries)
