"""The tests trust a forked process to behave as a new interpreter does."""

import os
import signal
import subprocess

import pytest
from support import run_python, start_python

pytestmark = pytest.mark.parametrize("fresh", [False, True], ids=["forked", "fresh"])


def test_what_a_script_is_given(fresh, tmp_path, monkeypatch):
    monkeypatch.setenv("INHERITED", "1")
    (tmp_path / "beside.py").touch()
    (script := tmp_path / "script.py").write_text(
        "import beside, os, sys; print(__name__, __file__, *sys.argv, os.getcwd(), *map(os.getenv, sys.argv[1:]))"
    )
    (work := tmp_path / "work").mkdir()
    output = run_python(script, "INHERITED", "ADDED", cwd=work, env={"ADDED": "2"}, fresh=fresh)
    assert output == f"__main__ {script} {script} INHERITED ADDED {work} 1 2\n"


@pytest.mark.parametrize(
    ("end", "status"),
    [("pass", 0), ("raise SystemExit(7)", 7), ("1 / 0", 1), ("raise KeyboardInterrupt", -signal.SIGINT)],
)
def test_threads_then_exit_handlers_then_finalizers_run_at_the_end(fresh, end, status):
    code = f"""
        import atexit, threading
        last = type("Last", (), {{"__del__": lambda self, print=print: print("finalizer")}})()
        atexit.register(print, "handler")
        threading.Thread(target=lambda: threading.main_thread().join() or print("thread")).start()
        {end}
    """
    assert run_python(code, status=status, fresh=fresh).startswith("thread\nhandler\nfinalizer\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_its_group_ends_it(fresh, number):
    code = "import os; print(os.getpid(), input(), flush=True); input()"
    with start_python(code, stdin=subprocess.PIPE, start_new_session=True, fresh=fresh) as process:
        print("heard", file=process.stdin, flush=True)
        assert process.stdout.readline() == f"{process.pid} heard\n" and process.poll() is None
        os.killpg(process.pid, number)
        assert process.wait(60) == -number


def test_no_two_draw_the_same_numbers(fresh):
    code = "import numpy, random, torch; print(random.random(), numpy.random.rand(), torch.rand(1).double().item())"
    assert not set(run_python(code, fresh=fresh).split()) & set(run_python(code, fresh=fresh).split())
