"""A run that has made thousands of saves is listed less often, and keeps the same."""

import errno
import time

import pytest
import torch
from support import noise, steps_of
from support.old_runs import age

import tensorkeep
from tensorkeep.storage.local import LocalFolder
from tensorkeep.storage.locations import open_storage
from tensorkeep.storage.objectstore import ObjectFolder


@pytest.fixture
def listings(monkeypatch):
    """The places whose records were listed. However slow this machine is, no listing counts as cheap."""
    monkeypatch.setattr("tensorkeep.catalog.pace._CHEAP_SHARE", 1e-6)
    listed = []
    for storage in (LocalFolder, ObjectFolder):

        def names(self, folder, real=storage.names):
            if folder == "checkpoints":
                listed.append(self.location)
            return real(self, folder)

        monkeypatch.setattr(storage, "names", names)
    return listed


def old_run(location, saves, **options):
    """It has just saved step 1, and pruned."""
    with tensorkeep.Run(location, **options) as run:
        run.save(0, state={"w": 0})
    for place in filter(None, (location, options.get("mirror"))):
        age(place, saves)
    with tensorkeep.Run(location, **options) as run:
        run.resume()
        save(run, [1])
    return run


def save(run, steps, **options):
    for step in steps:
        run.save(step, state={"w": torch.tensor([step])}, block=True, **options)


def test_a_short_run_is_pruned_after_every_save(folder, listings):
    run = old_run(folder, 390, keep_last=1)
    for step in range(2, 6):
        save(run, [step])
        assert steps_of(folder) == [step]


@pytest.mark.parametrize("keep_last", [2, None])
def test_a_long_run_is_listed_once_in_many_saves_and_at_a_wait(place, listings, keep_last):
    run = old_run(place, 800, keep_last=keep_last)
    listings.clear()
    save(run, range(2, 12))
    assert len(listings) == (2 if keep_last else 4)
    assert steps_of(place)[0] == (8 if keep_last else 0)
    run.wait()
    assert steps_of(place) == list(range(10 if keep_last else 0, 12))
    listings.clear()
    run.close()
    assert not listings


def test_a_prune_that_was_put_off_spares_pins_and_the_best(folder, listings):
    with old_run(folder, 4000, keep_last=1, best="score:max") as run:
        save(run, [2, 3], metrics={"score": 1})
        save(run, [4, 5, 6], metrics={"score": 0})
        tensorkeep.Checkpoint(f"{folder}@4").pin("kept")
    assert steps_of(folder) == [2, 4, 6]


def test_saves_that_are_far_apart_are_each_pruned(folder):
    run = old_run(folder, 1000, keep_last=1)
    time.sleep(run._saver._upkeep._pace.seconds_left)
    save(run, [2])
    assert steps_of(folder) == [2]


def test_many_bytes_are_pruned_at_once(folder, listings, monkeypatch):
    monkeypatch.setattr("tensorkeep.catalog.pace._MOST_BYTES", 10**6)
    run = old_run(folder, 4000, keep_last=1)
    for step, kept in ((2, [1, 2]), (3, [3])):
        run.save(step, state={"w": noise(0.6, step)}, block=True)
        assert steps_of(folder) == kept


def test_nothing_is_put_off_on_a_disk_that_is_nearly_full(folder, listings, monkeypatch):
    monkeypatch.setattr(LocalFolder, "free_bytes", lambda self: 10**8)
    save(old_run(folder, 4000, keep_last=1), [2])
    assert steps_of(folder) == [2]


def test_a_prune_that_was_put_off_never_costs_a_save(folder, listings, monkeypatch):
    run, write = old_run(folder, 4000, keep_last=1), LocalFolder.write

    def write_within_quota(self, name, *arguments):
        if len(list(folder.glob("data/*.index"))) >= 3:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        write(self, name, *arguments)

    monkeypatch.setattr(LocalFolder, "write", write_within_quota)
    save(run, range(2, 10))
    run.close()
    assert steps_of(folder) == [9]


def wait_for_copy(url, number):
    deadline = time.monotonic() + 60
    while not open_storage(url).stat(f"checkpoints/{number:08d}.json"):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_long_mirror_gets_each_save_without_a_listing_and_the_rest_at_the_end(folder, url, listings):
    with old_run(folder, 1000, keep_last=1, mirror=url) as run:
        listings.clear()
        for step in (2, 3, 4):
            save(run, [step])
            wait_for_copy(url, 1000 + step)
        assert listings.count(url) <= 1
        tensorkeep.Checkpoint(f"{folder}@2").pin("kept")
    assert steps_of(url) == steps_of(folder) == [2, 4]
    assert tensorkeep.load(f"{url}@kept")["w"] == 2


def test_a_long_mirror_that_another_job_has_taken_over_is_left_alone(folder, tmp_path, url, listings):
    first = old_run(folder, 600, keep_last=1, mirror=url)
    with tensorkeep.Run(tmp_path / "second", keep_last=1, mirror=url) as second:
        second.resume()
        save(second, [10])
    save(first, [2])
    with pytest.raises(tensorkeep.ConflictError, match="another job"):
        first.close()
    assert steps_of(url)[-1] == 10
