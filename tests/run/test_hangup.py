"""A closed terminal saves the step, as SIGTERM does."""

import os
import signal

import pytest
from support import start_python

import tensorkeep

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="This system has no SIGHUP.")

LOOP = """
    import os, signal, sys, tensorkeep, torch
    signal.signal(signal.SIGHUP, signal.{handler})
    loader = torch.utils.data.DataLoader(range(100), num_workers=1)
    with tensorkeep.Run(sys.argv[1]) as run:
        run.track(progress={{"seen": 0}})
        for step in run.steps(20):
            if step == 1:
                batches = iter({loader})
            next(batches)
            if step == 3:
                print("waiting", flush=True)
                os.read(0, 1)
                print("still in the step", flush=True)
                print("and here", file=sys.stderr)
                os.killpg(0, signal.SIGHUP)
                print("and after the signal", flush=True)
                for _ in range(10):
                    next(batches)
"""


def job(folder, output, wait, *, handler="SIG_DFL", loader="loader", code=LOOP):
    code = code.format(handler=handler, loader=loader)
    return start_python(code, folder, stdin=wait, stdout=output, stderr=output, start_new_session=True)


def status_after_closing(reader, writer, folder, **options):
    wait, go_on = os.pipe()
    with job(folder, writer, wait, **options) as process:
        os.close(writer)
        os.close(wait)
        with open(reader, "rb") as output:
            assert any(b"waiting" in line for line in output)
        os.close(go_on)
        return process.wait(60)


@pytest.mark.parametrize("loader", ["loader", "tensorkeep.ResumableLoader(loader)"])
def test_the_step_ends_although_the_terminal_is_gone(folder, loader):
    assert status_after_closing(*os.openpty(), folder, loader=loader) == 128 + signal.SIGHUP
    assert tensorkeep.Run(folder).latest.step == 3


def test_the_reader_of_a_pipe_dies_of_the_same_signal(folder):
    code = "\n".join(line for line in LOOP.splitlines() if "still in" not in line and "and here" not in line)
    assert status_after_closing(*os.pipe(), folder, code=code) == 128 + signal.SIGHUP
    assert tensorkeep.Run(folder).latest.step == 3


def test_under_nohup_the_training_goes_on(folder):
    loader = "tensorkeep.ResumableLoader(loader)"
    assert status_after_closing(*os.openpty(), folder, handler="SIG_IGN", loader=loader) == 0
    assert tensorkeep.Run(folder).latest.step == 20
