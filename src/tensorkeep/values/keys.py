"""Names and key prefixes, as users give them."""

from collections.abc import Iterable, Mapping


def listed(names: str | Iterable[str]) -> list[str]:
    """One name, or several."""
    return [names] if isinstance(names, str) else list(names)


def has_prefix(key: str, prefix: str) -> bool:
    """`layer1` is no prefix of `layer10`."""
    return key.startswith(prefix) and not (prefix[-1:].isalnum() and key[len(prefix) :][:1].isalnum())


def renamed(key: str, rename: Mapping[str, str]) -> str:
    """The longest prefix wins."""
    for old in sorted(rename, key=len, reverse=True):
        if has_prefix(key, old):
            return rename[old] + key[len(old) :]
    return key
