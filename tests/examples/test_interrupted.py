import os
import signal
import subprocess
import time

import pytest
from support import ROOT, assert_same, run_python, slow, start_python

import tensorkeep


def start(example, run):
    return start_python(ROOT / "examples" / example, run, stderr=subprocess.STDOUT, start_new_session=True)


def finish(process, status):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == status and "Traceback" not in output, output


def interrupt(example, run, number, after_lines, status):
    process = start(example, run)
    for _ in range(after_lines):
        assert process.stdout.readline()
    time.sleep(0.06)
    os.killpg(process.pid, number)
    finish(process, status)


@pytest.mark.parametrize("example", ["digits.py", slow("gan.py"), slow("dqn.py")])
def test_an_interrupted_example_ends_bit_identical(tmp_path, example):
    unbroken, interrupted = tmp_path / "unbroken", tmp_path / "interrupted"
    finish(start(example, unbroken), 0)
    interrupt(example, interrupted, signal.SIGTERM, 2, 143)
    interrupt(example, interrupted, signal.SIGKILL, 2, -9)
    assert 0 < tensorkeep.Checkpoint(interrupted).step < tensorkeep.Checkpoint(unbroken).step
    finish(start(example, interrupted), 0)
    assert_same(tensorkeep.load(interrupted), tensorkeep.load(unbroken))
    assert tensorkeep.Run(interrupted).history() == tensorkeep.Run(unbroken).history()


def test_the_demo(tmp_path):
    assert "bit for bit" in run_python(ROOT / "examples/demo.py", "--steps", "30", "--save-every", "5", cwd=tmp_path)
