"""The `rename` argument of `load_into` and `export`."""

import functools
from collections.abc import Callable, Mapping

from tensorkeep.values.keys import renamed

Rename = Mapping[str, str] | Callable[[str], str | None]
"""From old prefixes to new ones, or a function from a key to its new name. None from the function drops the key."""


def checked_rename(rename: Rename | None) -> Rename:
    """Check the argument. A function is wrapped, so that it is asked once for each key and its answers are checked."""
    if isinstance(rename, str):
        raise TypeError(f"rename={rename!r} must be a dict such as {{'old.': 'new.'}}, or a function of a key.")
    if not callable(rename):
        return dict(rename or {})

    @functools.cache
    def checked(key: str) -> str | None:
        new = rename(key)
        if new is not None and not (isinstance(new, str) and new):
            raise TypeError(f"rename gave {new!r} for the key {key!r}. Return the new key, or None to drop it.")
        return new

    return checked


def new_key(key: str, rename: Rename) -> str | None:
    return rename(key) if callable(rename) else renamed(key, rename)


def prefixes_of(rename: Rename) -> Mapping[str, str]:
    """The old and new prefixes, which can be checked for typos. A function has none."""
    return {} if callable(rename) else rename
