"""A background save holds one version of a state that another thread writes to, or raises."""

import threading

import numpy as np
import pytest
import torch
from support.ranks import on_ranks

import tensorkeep
from tensorkeep.saving.snapshots import taking

WRITES = {
    "one element": lambda state: state["tensor"][777].add_(1),
    "through data": lambda state: state["tensor"].data.add_(1),
    "numpy": lambda state: np.add(state["array"], 1, out=state["array"]),
    "strided": lambda state: state["strided"].add_(1),
}


def new_state():
    sparse = torch.eye(3).to_sparse()
    return {"tensor": torch.zeros(9999), "array": np.zeros(999), "strided": torch.zeros(9, 9).T, "sparse": sparse}


@pytest.fixture
def idle_thread():
    is_done = threading.Event()
    thread = threading.Thread(target=is_done.wait)
    thread.start()
    yield
    is_done.set()
    thread.join()


def write_during_copies(monkeypatch, state, write, times):
    copy_all, state["writes"] = taking.copy_all, 0

    def copy_and_write(copies):
        copy_all(copies)
        if state["writes"] < times:
            write(state)
            state["writes"] += 1

    monkeypatch.setattr(taking, "copy_all", copy_and_write)


@pytest.mark.parametrize("write", WRITES)
def test_a_torn_copy_is_made_again_with_its_plain_values(folder, monkeypatch, idle_thread, write):
    state = new_state()
    write_during_copies(monkeypatch, state, WRITES[write], times=2)
    with tensorkeep.Run(folder) as run:
        run.track(state=state)
        run.save(1, metrics={"loss": 1.0})
    saved = tensorkeep.load(folder)["state"]
    assert saved["writes"] == 2
    assert all(np.array_equal(saved[name], state[name]) for name in ("tensor", "array", "strided"))


def test_a_thread_that_never_rests_makes_the_save_raise_and_the_run_goes_on(folder, monkeypatch, idle_thread):
    state = new_state()
    write_during_copies(monkeypatch, state, WRITES["numpy"], times=5)
    with tensorkeep.Run(folder) as run:
        run.track(state=state)
        with pytest.raises(tensorkeep.CheckpointError, match="another thread .*\n  state/array\nPause"):
            run.save(1)
        assert run.latest is None
        run.save(2)
    assert tensorkeep.Checkpoint(folder).step == 2


def test_shared_memory_may_change_as_in_hogwild(folder, monkeypatch, idle_thread):
    state = {"tensor": torch.zeros(9999).share_memory_()}
    write_during_copies(monkeypatch, state, WRITES["through data"], times=99)
    with tensorkeep.Run(folder) as run:
        run.save(1, state={"state": state})
    assert state["writes"] == 1


def test_a_busy_actor_is_saved_whole_under_a_lock(folder):
    state, lock, is_done = {"weights": torch.zeros(1 << 20)}, threading.Lock(), threading.Event()

    def act():
        while not is_done.wait(0.001):
            with lock:
                state["weights"].add_(1)

    actor = threading.Thread(target=act)
    actor.start()
    try:
        with tensorkeep.Run(folder) as run:
            run.track(state=state)
            for step in range(1, 6):
                with lock:
                    run.save(step)
                run.wait()
                assert len(run.latest["state"]["weights"].unique()) == 1
    finally:
        is_done.set()
        actor.join()


def tear_on_one_rank(rank, folder):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    state = {"tensor": torch.zeros(9999)}
    write_during_copies(pytest.MonkeyPatch(), state, WRITES["one element"], times=rank)
    with tensorkeep.Run(folder) as run:
        run.track(state=state)
        run.save(1)
        run.wait()
        state["tensor"].fill_(9)
        run.resume()
    assert state["tensor"].sum() == rank


def test_all_ranks_copy_again_together(folder):
    on_ranks(2, tear_on_one_rank, folder)
