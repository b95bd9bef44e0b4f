"""Check that a framework still has the private names that its door lists in its `private.py`, and replace some.

| an entry | asks for |
|---|---|
| `module:Class.name` | That attribute, on the class or on its instances. |
| `module:function(a, b)` | Exactly these parameters, as an override needs. A method's `self` is left out. |
| `module:function(a, b, ...)` | These parameters first. |
"""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from tensorkeep.errors import CheckpointError
from tensorkeep.messages import bullet_lines


def require_names(package: ModuleType, entries: Iterable[str], *, tested: str) -> None:
    """`tested` is a range of versions. One outside it is accepted if it lacks nothing."""
    problems = list(filter(None, map(_problem_with, entries)))
    if problems:
        raise CheckpointError(
            f"{package.__name__} {package.__version__} lacks what this version of tensorkeep uses:"
            f"{bullet_lines(problems)}\nInstall a version from {tested}, or a newer tensorkeep."
        )


@contextlib.contextmanager
def replaced(owner: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Replace a function of one module or object. The stand-in gets the original, and then that one's arguments."""
    attributes, original = vars(owner), getattr(owner, name)
    had_own = name in attributes
    attributes[name] = partial(stand_in, original)
    try:
        yield
    finally:
        if had_own:
            attributes[name] = original
        else:
            del attributes[name]


def do_nothing(*arguments: Any, **options: Any) -> None:
    pass


def _problem_with(entry: str) -> str | None:
    module, _, rest = entry.partition(":")
    path, _, parameters = rest.partition("(")
    *classes, name = path.split(".")
    missing = f"{module} has no {path}"
    try:
        owner = importlib.import_module(module)
        for cls in classes:
            owner = getattr(owner, cls)
    except (ImportError, AttributeError):
        return missing
    if not parameters:
        return None if hasattr(owner, name) or (classes and _methods_mention(owner, name)) else missing
    if not hasattr(owner, name):
        return missing
    taken = _other_parameters(getattr(owner, name), parameters.rstrip(")").replace(",", " ").split())
    return None if taken is None else f"{path} takes ({', '.join(taken)}), and not ({parameters}"


def _methods_mention(cls: Any, name: str) -> bool:
    """An attribute of the instances shows only in the class's code, and a door is made before most instances are."""
    methods = [inspect.unwrap(member) for member in vars(cls).values() if inspect.isfunction(member)]
    return any(name in method.__code__.co_names for method in methods if inspect.isfunction(method))


def _other_parameters(function: Any, wanted: list[str]) -> list[str] | None:
    """What the function takes, unless that is what is wanted."""
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return None  # Another library has wrapped it.
    named = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    taken = named[1:] if named[:1] == ["self"] else named
    if wanted[-1:] == ["..."]:
        return None if taken[: len(wanted) - 1] == wanted[:-1] else taken
    return None if taken == wanted else taken
