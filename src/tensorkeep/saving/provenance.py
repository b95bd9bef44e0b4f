"""Where a checkpoint came from. The environment is never recorded: it is where secrets live."""

import contextlib
import os
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tensorkeep
from tensorkeep.format.tree import Node, dict_node, fields
from tensorkeep.saving.background import before_threads
from tensorkeep.saving.imported import Imported
from tensorkeep.values.settings import config_node

_GIT_SECONDS = 10.0
_MOST_STATUS = 4000
_LIBRARIES = ("numpy", "transformers", "accelerate", "lightning", "peft", "torchvision")
"""These are asked for their versions, since they are often run from a checkout that is not installed."""


class Provenance:
    def __init__(self) -> None:
        self._git: dict[str, Any] | None = None
        self._imported = Imported()
        self._threads: dict[str, threading.Thread] = {}
        self._node: Node = None
        self._deadline = 0.0

    def start(self) -> None:
        """Ask git and look at the imports early, so that the answers are there by the first save."""
        if not self._deadline:
            self._deadline = time.monotonic() + _GIT_SECONDS
            before_threads()
            script = getattr(sys.modules.get("__main__"), "__file__", None)
            folder = os.path.dirname(os.path.abspath(script)) if script else "."
            self._in_background("git", partial(self._ask_git, folder))
            self._in_background("imports", self._imported.update)

    def node(self, world_size: int) -> Node:
        if self._node is None:
            self.start()
            self._wait()
            self._node = config_node(
                {
                    "command": [str(argument) for argument in sys.argv],
                    "git": self._git,
                    "host": socket.gethostname(),
                    "devices": _devices(),
                    "world_size": world_size,
                }
            )
        imported = self._imported
        imported.update()  # A training imports more as it goes.
        # These are no config: a hash or a version is no secret, even under a name such as `auth.py`.
        found = {
            "versions": _versions(imported.versions),
            "code": dict(sorted(imported.code.items())),
            "script": imported.script,
        }
        return dict_node(fields(self._node) | {name: dict_node({**texts}) for name, texts in found.items() if texts})

    def _in_background(self, name: str, task: Callable[[], object]) -> None:
        thread = threading.Thread(target=task, name=f"tensorkeep-{name}", daemon=True)
        with contextlib.suppress(RuntimeError):
            thread.start()
            self._threads[name] = thread

    def _wait(self) -> None:
        for name, thread in self._threads.items():
            thread.join(max(0.0, self._deadline - time.monotonic()) if name == "git" else None)

    def _ask_git(self, folder: str) -> None:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            commit = self._run_git(folder, "rev-parse", "--verify", "HEAD")
            if commit is None:
                return
            self._git = {"branch": self._run_git(folder, "branch", "--show-current") or None, "commit": commit}
            self._git |= {
                "remote": self._run_git(folder, "remote", "get-url", "origin"),
                "dirty": None,
                "status": None,
            }
            # This comes last, since it may run out of time.
            status = self._run_git(folder, "status", "--porcelain")
            if status is not None:
                # Untracked files, such as the run itself, do not count as changes.
                dirty = any(not line.startswith("??") for line in status.splitlines())
                self._git = self._git | {"dirty": dirty, "status": status[:_MOST_STATUS]}

    def _run_git(self, folder: str, *arguments: str) -> str | None:
        git = shutil.which("git")
        if git is None:
            return None
        # No pipes: a loader worker forked at this moment would inherit one, and hold it open.
        with tempfile.TemporaryFile() as output:
            result = subprocess.run(
                [git, "--no-optional-locks", "-C", folder, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                close_fds=False,
                timeout=self._deadline - time.monotonic(),
            )
            output.seek(0)
            return None if result.returncode else output.read().decode(errors="replace").rstrip()


def _versions(installed: dict[str, str]) -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    versions: dict[str, object] = {
        "python": platform.python_version(),
        "tensorkeep": tensorkeep.__version__,
        "torch": torch.__version__,
    }
    versions |= {"cuda": torch.version.cuda, **loaded}
    stated = {name: str(version) for name, version in versions.items() if version}
    return stated | {name: version for name, version in sorted(installed.items()) if name not in stated}


def _devices() -> list[str]:
    if not torch.cuda.is_initialized():  # Asking would start CUDA.
        return ["cpu"]
    return [torch.cuda.get_device_name(device) for device in range(torch.cuda.device_count())]
