"""How signals reach the command of `tensorkeep wrap`."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

if sys.platform == "win32":
    pytest.skip("it needs POSIX signals", allow_module_level=True)

COUNTING = """
import atexit, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, both := [signal.SIGINT, signal.SIGTERM])
atexit.register(os._exit, 3)
print(number := "ready", flush=True)
while number != "SIGTERM":
    print(number := signal.Signals(signal.sigwait(both)).name, flush=True)
"""


@contextlib.contextmanager
def started(*command):
    """Yields once the command has printed a line. Its output is at an end when all of its processes are."""
    words = [sys.executable, "-m", "tensorkeep", "wrap", "--", *map(str, command)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, text=True, start_new_session=True, **pipes) as process:
        assert process.stdout.readline()
        yield process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_command_and_shows_in_the_status(number):
    with started("sh", "-c", "echo ready; exec sleep 1000") as process:
        process.send_signal(number)
        assert process.stdout.read() == ""
    assert process.returncode == -number


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_arrives_once(send):
    with started(sys.executable, "-c", COUNTING) as process:
        send(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "SIGINT\n"
        process.terminate()
        assert process.stdout.read() == "SIGTERM\n"
    assert process.returncode == 3


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_training_gets_the_signal_that_killed_its_launchers_and_is_waited_for(send):
    launcher = ["sh", "-c", '"$@"; exit $?', "sh"]
    with started(*launcher, *launcher, sys.executable, "-c", COUNTING + "sys.stdin.read()") as process:
        send(process.pid, signal.SIGTERM)
        assert process.stdout.readline() == "SIGTERM\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
    assert process.returncode == -signal.SIGTERM
