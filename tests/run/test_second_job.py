import errno
import os
import signal
from unittest import mock

import pytest
from support import run_python, start_python, steps_of

import tensorkeep

FIRST_JOB = """
    import os, sys, time, tensorkeep
    run = tensorkeep.Run(sys.argv[1], keep_last=1, save_every=1)
    run.track(state={})
    for step in run.steps(2):
        if step == 2:
            run.wait()
            worker = os.fork()
            if worker == 0:
                time.sleep(100)
                os._exit(0)
            print(worker, flush=True)
            sys.stdin.readline()
    print("done", flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def first_job(folder):
    """It waits in its second step, with a worker of its own."""
    job = start_python(FIRST_JOB, folder, stdin=-1)
    worker = int(job.stdout.readline())
    yield job
    os.kill(worker, signal.SIGKILL)
    job.kill()
    job.communicate()


def second_job(folder):
    run = tensorkeep.Run(folder, keep_last=1)
    run.track(state={})
    return run


def test_a_second_job_is_refused_only_while_the_first_one_loops(folder, first_job):
    for begin in (lambda run: run.steps(5), lambda run: run.end_step(5), lambda run: run.save(5)):
        with pytest.raises(tensorkeep.ConflictError, match=f"process {first_job.pid} .* is training in"):
            begin(second_job(folder))
    evaluator = second_job(folder)
    assert evaluator.resume() == 1
    evaluator.latest.add_metrics({"accuracy": 0.5})

    first_job.stdin.write("\n")
    first_job.stdin.flush()
    assert first_job.stdout.readline() == "done\n"
    assert list(second_job(folder).steps(3)) == [3]


def test_a_dead_job_and_its_orphaned_worker_block_nothing(folder, first_job):
    first_job.kill()
    first_job.wait()
    assert list(second_job(folder).steps(3)) == [2, 3]
    assert sorted(os.listdir(folder)) == [".tensorkeep-job", "checkpoints", "data", "notes"]


def test_an_unclosed_run_blocks_nothing_in_its_own_process_nor_after_a_save(folder):
    unclosed = second_job(folder)
    unclosed.end_step(1)
    assert list(second_job(folder).steps(1)) == [1]
    del unclosed
    saved = second_job(folder)
    saved.save(saved.resume() + 1)
    saved.checkpoints()
    run_python("import sys, tensorkeep; tensorkeep.Run(sys.argv[1]).save(3, state={'x': 1})", folder)
    assert steps_of(folder)[-1] == 3


def test_a_file_system_without_locks_is_used_all_the_same(folder):
    with mock.patch("fcntl.lockf", side_effect=OSError(errno.ENOLCK, "No locks available")):
        assert list(second_job(folder).steps(1)) == [1]
    assert sorted(os.listdir(folder)) == [".tensorkeep-job", "checkpoints", "data", "notes"]
