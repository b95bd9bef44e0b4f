"""A run is damaged, or loses records, and is repaired beside writers and pruners, with crashes and power cuts."""

import contextlib

from simulation.disk import Inode
from simulation.world import World, content, read_parts

from tensorkeep.catalog import annotate
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.prune import prune
from tensorkeep.catalog.retention import Rules
from tensorkeep.copies.copy import Copier
from tensorkeep.copies.repair.repair import repair_run
from tensorkeep.errors import CheckpointError, DamagedError
from tensorkeep.format.record import Policy
from tensorkeep.sources.stored import InRun
from tensorkeep.writing.writer import Writer


class Accident(World):
    def play(self):
        self.policy = self.chance.choice([Policy(), Policy(keep_last=3)])
        self.policies = [self.policy]
        self.fill_run_and_mirror()
        self.run.sync("data")  # The name of the last spare reaches the disk in the system's own time.
        self.disk.cut_power()
        self.chance.choice([self.damage_files, self.damage_a_record, self.lose_records, self.lose_a_pin])()
        self.disk.durable = dict(self.disk.live)
        before = self.sound_checkpoints()
        for _ in range(2):
            roles = [self.repairer, self.writer, self.pruner]
            self.interleave([self.repairer, *(role for role in roles if self.chance.random() < 0.5)])
            removed = Catalog(self.run).refresh().removed
            assert before - removed <= self.sound_checkpoints(), "a sound checkpoint was damaged"
        assert self.repair().unmended == [], "damage stays"
        self.disk.cut_power()
        self.check()
        return self.operations

    def fill_run_and_mirror(self):
        writer, copier = Writer(self.run, delta=self.delta), Copier(Writer(self.mirror), link=False)
        for _ in range(self.chance.randint(3, 6)):
            self.save(writer)
            catalog = writer.committer.catalog
            copier.copy(InRun(self.run, catalog.refresh().latest()), in_order=True)
            prune(catalog, Rules(self.policy))

    def files(self, folder):
        return sorted(key for key in self.disk.live if key[:2] == ("run", folder))

    def spoil(self, key):
        data = bytearray(self.disk.live[key].data)
        data[self.chance.randrange(len(data))] ^= 1
        self.disk.live[key] = spoiled = Inode()
        spoiled.data, spoiled.synced = bytes(data), True

    def damage_files(self):
        for key in self.chance.sample(self.files("data"), 3):
            self.chance.choice([self.spoil, self.disk.live.pop])(key)

    def damage_a_record(self):
        self.spoil(self.chance.choice(self.files("checkpoints")[-3:]))

    def lose_records(self):
        records = self.files("checkpoints")
        for key in self.chance.choice([records[-1:], records[-2:], records[-3:], records[-2:-1], records[-3:-2]]):
            del self.disk.live[key]

    def lose_a_pin(self):
        catalog = Catalog(self.run).refresh()
        record = catalog.entries()[0].record
        annotate.pin(catalog, record.number, f"pin-{record.id}")
        self.pinned.append(record)
        self.chance.choice([self.spoil, self.disk.live.pop])(next(k for k in self.files("notes") if "-" in k[2]))

    def repair(self):
        return repair_run(Catalog(self.run).refresh(), [Catalog(self.mirror).refresh()])

    def repairer(self):
        with contextlib.suppress(CheckpointError, OSError):
            self.repair()

    def sound_checkpoints(self):
        sound = set()
        for entry in Catalog(self.run).refresh().entries():
            with contextlib.suppress(DamagedError):
                assert read_parts(InRun(self.run, entry)).items() <= content(entry.record.step).items()
                sound.add(entry.number)
        return sound
