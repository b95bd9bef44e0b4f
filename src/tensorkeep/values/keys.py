"""Change the prefixes of a state dict's keys."""

from collections.abc import Mapping


def renamed(key: str, rename: Mapping[str, str]) -> str:
    """The longest prefix wins. `layer1` is no prefix of `layer10`."""
    for old in sorted(rename, key=len, reverse=True):
        if key.startswith(old) and not (old[-1:].isalnum() and key[len(old) :][:1].isalnum()):
            return rename[old] + key[len(old) :]
    return key
