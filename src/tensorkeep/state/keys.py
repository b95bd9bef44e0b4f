"""Decide which stored key goes to which live key."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorkeep.errors import MismatchError
from tensorkeep.state.wrappers import without
from tensorkeep.values.keys import has_prefix, renamed

_MODULE = frozenset({"module"})


@dataclass(frozen=True)
class Matching:
    """How keys are to be paired. The fields are `load_into`'s arguments, and the defaults are a resume's."""

    strict: bool = True
    rename: Mapping[str, str] = field(default_factory=dict)
    skip: Sequence[str] = ()
    mismatch: Mapping[str, str] = field(default_factory=dict)
    match: str = "name"

    def skips(self, name: str) -> bool:
        return any(_covers(glob, name) for glob in self.skip)

    def on_mismatch(self, name: str) -> str | None:
        return next((action for glob, action in self.mismatch.items() if _covers(glob, name)), None)

    def idle(self, stored: Iterable[str], live: Iterable[str]) -> list[str]:
        """The prefixes and globs that apply to nothing, and so are likely misspelt."""
        if not (self.rename or self.skip or self.mismatch):
            return []
        plain = [spelling for key in stored for spelling in (without(key), without(without(key), _MODULE))]
        names = [*live, *(renamed(name, self.rename) for name in plain)]
        idle = [old for old in self.rename if not any(has_prefix(name, old) for name in plain)]
        return idle + [glob for glob in (*self.skip, *self.mismatch) if not any(_covers(glob, n) for n in names)]


def _covers(glob: str, name: str) -> bool:
    """A module's name stands for everything in it."""
    return fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(name, f"{glob}.*")


@dataclass(frozen=True)
class Pairing:
    pairs: dict[str, str]
    """The stored key for each live name."""
    renamed: dict[str, str]
    missing: list[str]
    unexpected: dict[str, str]
    """The stored key for each name that nothing took."""
    skipped: list[str]


def pair_keys(stored: Iterable[str], live: Sequence[str], matching: Matching) -> Pairing:
    """`live` is free of wrappers already."""
    plain = {key: without(key) for key in stored}
    excess = max(0, _wrapping(plain.values()) - _wrapping(live))
    plain = {key: name.split(".", excess)[-1] for key, name in plain.items()}
    names = {key: _renamed_through_wrappers(name, matching.rename) for key, name in plain.items()}
    skipped = [name for name in dict.fromkeys([*live, *names.values()]) if matching.skips(name)]
    wanted = [name for name in live if not matching.skips(name)]
    offered = _by_name({key: name for key, name in names.items() if not matching.skips(name)})
    if matching.match == "order":
        if len(offered) != len(wanted):
            raise MismatchError(f"by order, {len(offered)} saved tensors cannot fill {len(wanted)} live ones")
        pairs = dict(zip(wanted, offered.values(), strict=True))
        return Pairing(pairs, {key: name for name, key in pairs.items() if plain[key] != name}, [], {}, skipped)
    pairs = {name: offered.pop(name) for name in wanted if name in offered}
    # What is left may have been inside a wrapper further down, on either side.
    left: dict[str, list[str]] = defaultdict(list)
    for name in live if offered else ():
        left[without(name, _MODULE)].append(name)
    for name in list(offered):
        candidates = left.get(without(name, _MODULE), [])
        free = [other for other in candidates if other not in pairs]
        if len(free) > 1 or (candidates and not free):
            rival = pairs[candidates[0]] if not free else free[1]
            raise MismatchError(f"{offered[name]} and {rival} are both {candidates[0]} once wrappers are removed")
        if free:
            key = offered.pop(name)
            if not matching.skips(free[0]):
                pairs[free[0]] = key
    changed = {key: name for name, key in pairs.items() if names[key] != plain[key]}
    return Pairing(pairs, changed, [name for name in wanted if name not in pairs], offered, skipped)


def suggest_rename(stored: Iterable[str], live: Iterable[str]) -> dict[str, str] | None:
    """The change of prefix that would pair the most keys."""
    by_ending: dict[str, list[str]] = defaultdict(list)
    for name in live:
        for at in _starts(name):
            by_ending[name[at:]].append(name[:at])
    votes: Counter[tuple[str, str]] = Counter()
    for key in stored:
        for at in [at for at in _starts(key) if key[at:] in by_ending][:1]:
            votes.update((key[:at], prefix) for prefix in by_ending[key[at:]][:50])
    return dict([votes.most_common(1)[0][0]]) if votes else None


def _starts(key: str) -> list[int]:
    return [0, *(at + 1 for at, character in enumerate(key) if character == ".")]


def _renamed_through_wrappers(name: str, rename: Mapping[str, str]) -> str:
    for spelling in (name, without(name, _MODULE)) if rename else ():
        if (changed := renamed(spelling, rename)) != spelling:
            return changed
    return name


def _wrapping(keys: Iterable[str]) -> int:
    """How many times every key begins with `module.`."""
    return min(
        (next(n for n in range(len(key) + 1) if not key.startswith("module.", 7 * n)) for key in keys), default=0
    )


def _by_name(names: Mapping[str, str]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for key, name in names.items():
        if keys.setdefault(name, key) != key:
            raise MismatchError(f"{keys[name]} and {key} are both {name} once wrappers are removed and keys renamed")
    return keys
