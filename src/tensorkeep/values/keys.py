"""Names and key prefixes, as users give them."""

from collections.abc import Iterable, Mapping


def listed(names: str | Iterable[str]) -> list[str]:
    """Make a list of an argument that is either one name or several."""
    return [names] if isinstance(names, str) else list(names)


def has_prefix(key: str, prefix: str) -> bool:
    """A prefix may not end in the middle of a word or number, so `layer1` is no prefix of `layer10`."""
    if not key.startswith(prefix):
        return False
    following = key[len(prefix) : len(prefix) + 1]
    return not (prefix[-1:].isalnum() and following.isalnum())


def renamed(key: str, rename: Mapping[str, str]) -> str:
    """Replace the key's prefix. If several prefixes in `rename` match, the longest is used."""
    for old in sorted(rename, key=len, reverse=True):
        if has_prefix(key, old):
            return rename[old] + key[len(old) :]
    return key
