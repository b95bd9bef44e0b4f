"""Suggest what a mistyped path in a checkpoint may have meant.

Names are compared by their words, which are the pieces between dots and slashes.
"""

import difflib
import re
from collections.abc import Sequence

from tensorkeep.format.tree import Node, walk
from tensorkeep.messages import choices

_MAX_SUGGESTIONS = 3
_MAX_COMPARED = 2000
"""Comparing spellings is slow, so only so many names are tried."""


def did_you_mean(names: Sequence[str]) -> str:
    """A question to append to a message, or nothing if there are no names."""
    return f" Did you mean {' or '.join(map(repr, names[:_MAX_SUGGESTIONS]))}?" if names else ""


def nearest_parts(tree: Node, missing: str) -> str:
    """Sentences to append to a message: the likeliest names, and what there is where `missing` leaves the tree."""
    names, wanted = _all_names(tree), _words(missing)
    # `depth` counts the words at the start of `missing` that do exist, and `below` has the names that begin with them.
    depth = max((len(words) for words in names.values() if words == wanted[: len(words)]), default=0)
    depth = min(depth, len(wanted) - 1)
    below = {name: words for name, words in names.items() if words[:depth] == wanted[:depth]}

    meant = [name for name, words in names.items() if _is_short_for(wanted, words)]
    meant.sort(key=lambda name: len(names[name]))
    if not meant:
        rests = {".".join(words[depth:]): name for name, words in below.items() if len(words) == len(wanted)}
        close = difflib.get_close_matches(".".join(wanted[depth:]), list(rests)[:_MAX_COMPARED], _MAX_SUGGESTIONS)
        meant = [rests[rest] for rest in close]
    return f"{did_you_mean(meant)} It has: {choices(_next_names(below, depth))}."


def _next_names(names: dict[str, tuple[str, ...]], depth: int) -> list[str]:
    """The shortest names with more than `depth` words. If there are none, as below a tensor, all of `names`."""
    longer = {name: words for name, words in names.items() if len(words) > depth}
    known = set(longer.values())
    shortest = [name for name, words in longer.items() if known.isdisjoint(words[:n] for n in range(len(words)))]
    return shortest or list(names)


def _all_names(tree: Node) -> dict[str, tuple[str, ...]]:
    """Every name that `find_part` takes, with its words."""
    names: dict[str, None] = {}
    for path, _ in walk(tree):
        if path:
            for dot in re.finditer(r"(?<=.)\.", path[-1]):
                names["/".join((*path[:-1], path[-1][: dot.start()]))] = None
            names["/".join(path)] = None
    return {name: _words(name) for name in names}


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[./]", name.strip("./")))


def _is_short_for(wanted: tuple[str, ...], words: tuple[str, ...]) -> bool:
    """Whether only separators differ or words are left out, such as the part's name or a wrapper's `module`."""
    remaining = iter(words)
    return wanted[-1] == words[-1] and all(word in remaining for word in wanted)
