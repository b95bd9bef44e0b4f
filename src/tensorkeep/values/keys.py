"""Names and key prefixes, as users give them."""

from collections.abc import Iterable, Mapping


def listed(names: str | Iterable[str]) -> list[str]:
    """One name, or several."""
    return [names] if isinstance(names, str) else list(names)


def renamed(key: str, rename: Mapping[str, str]) -> str:
    """The longest prefix wins. `layer1` is no prefix of `layer10`."""
    for old in sorted(rename, key=len, reverse=True):
        if key.startswith(old) and not (old[-1:].isalnum() and key[len(old) :][:1].isalnum()):
            return rename[old] + key[len(old) :]
    return key
