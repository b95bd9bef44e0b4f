"""Run a function on several real processes. They are forked from one that has run the function's file."""

import datetime
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
import traceback

import torch.distributed as dist

from support import run_python, skip_if_core_only
from support.processes import PATIENCE


def on_ranks(count, function, *arguments, statuses=None, frameworks=False):
    """`function(rank, *arguments)` must be at the top of its file, and its arguments are passed as text."""
    skip_if_core_only()
    home = function.__code__.co_filename
    launching = f"ranks.launch({home!r}, {function.__name__!r}, {count}, sys.argv[1:])"
    code = f"import sys; from support import ranks; {launching}"
    output = run_python(code, *arguments, frameworks=frameworks, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert f"statuses {statuses or [0] * count}" in output, output
    return output


def launch(path, name, count, arguments):
    function = runpy.run_path(path)[name]
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        processes = [
            context.Process(target=_rank, args=(function, rank, count, folder, arguments)) for rank in range(count)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + PATIENCE - 30  # Ranks that hang must be gone before this process is killed.
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
    print("statuses", [process.exitcode for process in processes], flush=True)
    os._exit(0)  # Taking torch down takes a second.


def _rank(function, rank, count, folder, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    status = 0
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), count, rank)
        function(rank, *arguments)
    except SystemExit as exit:
        status = exit.code
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)
