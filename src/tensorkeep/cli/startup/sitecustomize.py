"""Python runs this at the start of every process under `tensorkeep wrap`, which puts this folder first on its path.

It imports nothing that is not loaded already, since most of those processes train nothing.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _TrainerFinder:
    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        if name != "transformers.trainer":
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path) for finder in others)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            run_module = spec.loader.exec_module

            def run_and_patch(module: "ModuleType") -> None:
                run_module(module)
                _patch(module.Trainer)

            spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec


def _patch(trainer: "Any") -> None:
    import functools

    @functools.wraps(trainer.__init__)  # Tools read the class's signature.
    def make(cls: type, *arguments: object, **options: object) -> object:
        try:
            from tensorkeep.integrations.transformers.wrapped import class_for
        except ImportError as error:
            raise ImportError(
                f"`tensorkeep wrap` cannot save this trainer: {error}. Install tensorkeep for {sys.executable} too."
            ) from error
        return object.__new__(class_for(cls))

    trainer.__new__ = staticmethod(make)


def _run_the_one_that_this_hides() -> None:
    here, own = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TrainerFinder())
    _run_the_one_that_this_hides()
