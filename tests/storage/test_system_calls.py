import re
import shutil
import subprocess
import sys

import pytest

CALLS = {
    "openat": "create",
    "fsync": "sync",
    "link": "link",
    "linkat": "link",
    "unlink": "delete",
    "unlinkat": "delete",
}


def shortened(path):
    return re.sub(r"-[0-9a-f]{8,16}", "", path).replace("0000000", "")


@pytest.mark.skipif(shutil.which("strace") is None, reason="strace is not installed")
def test_a_save_makes_the_calls_that_the_simulation_assumes(folder, tmp_path):
    code = "import sys, tensorkeep\nrun = tensorkeep.Run(sys.argv[1], keep_last=1)\n"
    code += "for n in (1, 2): run.save(n, state={'x': bytes([n]) * 99_999})"
    trace = [
        "strace",
        "-fy",
        "--seccomp-bpf",
        "-o",
        tmp_path / "trace",
        "-e",
        f"trace={','.join('?' + call for call in CALLS)}",
    ]
    subprocess.run([*trace, sys.executable, "-c", code, folder], check=True)
    calls = []
    for call, arguments in re.findall(r"^\d+ +(\w+)\((.*)", (tmp_path / "trace").read_text(), re.MULTILINE):
        paths = re.findall(rf"{folder}/(\w[\w./-]+)", arguments)  # Not the lock, on which nothing rests.
        if paths and (call != "openat" or "O_CREAT" in arguments):
            assert call != "openat" or "O_EXCL" in arguments
            calls.append(f"{CALLS[call]} {shortened(paths[-1])}")
    second = calls[calls.index("create data/2-000.safetensors") :]
    assert second == [
        *(
            "create data/2-000.safetensors",
            "sync data/2-000.safetensors",
            "create data/2.index",
            "sync data/2.index",
            "sync data",
        ),
        *("create data/2.tmp", "sync data/2.tmp", "link checkpoints/2.json", "delete data/2.tmp", "sync checkpoints"),
        *("create data/2.tmp", "sync data/2.tmp", "link data/2.spare", "delete data/2.tmp"),
        *("sync checkpoints", "sync notes"),
        *("create data/1.tmp", "sync data/1.tmp", "link notes/1.note", "delete data/1.tmp"),
        *("create notes/1.removed", "sync notes/1.removed", "sync notes", "delete notes/1.note"),
        *("delete data/1-000.safetensors", "delete data/1.index", "delete data/1.spare"),
    ]
