"""Find the checkpoint to resume, passing over damage. Rank 0 chooses, and all ranks try what it chose."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from tensorkeep.blocks.damage import has_missing_file
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.commit import Committer
from tensorkeep.catalog.select import fallback_order, select
from tensorkeep.catalog.stored import source_name
from tensorkeep.errors import CheckpointError, DamagedError, FallbackWarning, NotFoundError, bullet_lines, choices, warn
from tensorkeep.format.names import DATA, DATA_NAME, number_of
from tensorkeep.format.notes import Entry
from tensorkeep.run.recovery import Recovery
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.interface import size_if_present
from tensorkeep.writing.team import Team, agree, from_leader

Result = TypeVar("Result")


def on_all_ranks(team: Team, action: Callable[[], Result]) -> Result:
    """If any rank meets damage, all raise it. Any other error goes before damage, since it ends the search."""
    damage = None
    with team.failing_together():
        try:
            result = action()
        except DamagedError as error:
            damage = error
        damage = agree(team, damage, lambda reports: next(filter(None, reports), None))
    if damage:
        raise damage
    return result


class Fallback:
    """One search. `at` is what follows the `@` of a source, and a checkpoint that it names has no substitute."""

    def __init__(
        self,
        committer: Committer,
        recovery: Recovery | None,
        team: Team,
        at: str | None,
        among: Callable[[Entry], bool],
        timeout: float,
    ) -> None:
        self._committer, self._storage, self._recovery, self._team = committer, committer.storage, recovery, team
        self._must_exist = at is not None
        self._named = None if at == "latest" else at
        self._among = among
        self._deadline = time.monotonic() + timeout
        self._damage: dict[int, str] = {}
        self._reported: set[int] = set()

    @property
    def warnings(self) -> list[Warning]:
        """What went wrong with the mirror."""
        return [FallbackWarning(notice) for notice in self._recovery.notices] if self._recovery else []

    def search(self, attempt: Callable[[InRun], Result]) -> Result | None:
        """Returns the first attempt's result that raises no `DamagedError`, or None for a run without checkpoints."""
        team = self._team
        substitute = "an earlier checkpoint, or the mirror's copy" if self._recovery else "an earlier checkpoint"
        while True:
            entry, passed_over = from_leader(team, self._choose)
            for damage in passed_over:
                warn(FallbackWarning(f"{damage}\nResuming from {substitute}."))
            if entry is None:
                return None
            opened = InRun(self._storage, entry, rank=team.rank if entry.record.ranks == team.size else 0)
            try:
                return attempt(opened)
            except DamagedError as error:
                if not from_leader(team, partial(self._is_only_late, opened, error)):
                    self._damage[entry.number] = str(error)

    def _choose(self) -> tuple[Entry | None, list[str]]:
        """The checkpoint to try next, and the damage that it is the first to pass over."""
        catalog = self._committer.take_over()
        while self._recovery and self._recovery.fetch(self._candidate(catalog), self._named):
            catalog = self._committer.take_over()
        if self._named is not None:
            return self._require_named(catalog, self._named), []
        candidate = self._candidate(catalog)
        damage = self._damage_above(catalog, candidate.number if candidate else 0)
        if candidate:
            unreported = [text for number, text in damage.items() if number not in self._reported]
            self._reported.update(damage)
            return candidate, unreported
        if damage:
            raise DamagedError(
                f"Every checkpoint of {self._storage.location} that could be resumed is damaged:"
                f"{bullet_lines(' '.join(text.split()) for text in damage.values())}\n"
                "Restore its files from a copy, or train into another folder."
            )
        if any(map(self._among, catalog.entries())):
            raise NotFoundError(
                f"{self._storage.location} holds only thinned checkpoints. Use load_into for their weights."
            )
        if self._must_exist:
            select(catalog, "latest")
        return None, []

    def _candidate(self, catalog: Catalog) -> Entry | None:
        """The run's first checkpoint that is not known to be damaged."""
        entries = catalog.entries()
        if self._named is not None:
            try:
                entries = [select(catalog, self._named)]
            except (NotFoundError, DamagedError):
                return None
        for entry in fallback_order(entries):
            if entry.number not in self._damage and self._among(entry):
                return entry
        return None

    def _require_named(self, catalog: Catalog, at: str) -> Entry:
        entry = select(catalog, at)
        if entry.number in self._damage:
            raise DamagedError(self._damage[entry.number])
        if entry.thinned:
            raise NotFoundError(
                f"{source_name(self._storage, entry.number)} is thinned: it holds only {choices(entry.user_parts)}. "
                "Use load_into for its weights, or resume from a whole checkpoint."
            )
        return entry

    def _damage_above(self, catalog: Catalog, chosen: int) -> dict[int, str]:
        """By number, newest first: the failed attempts, and the records newer than the chosen one that are unusable."""
        damage = {number: text for number, text in self._damage.items() if catalog.entry(number)}
        for number, error in (catalog.unreadable | self._lost_records(catalog)).items():
            if number > chosen:
                damage[number] = str(error)
        return dict(sorted(damage.items(), reverse=True))

    def _lost_records(self, catalog: Catalog) -> dict[int, DamagedError]:
        """Data far past the highest record means that records have been deleted."""
        newest = max((number_of(name, DATA_NAME) or 0 for name in self._storage.names(DATA)), default=0)
        if newest <= catalog.highest + 1 or newest <= self._committer.take_over().highest + 1:
            return {}
        return {newest: DamagedError(f"the record of {source_name(self._storage, newest)} is missing")}

    def _is_only_late(self, opened: InRun, error: DamagedError) -> bool:
        """A network file system may show a new file to some ranks late. Then all ranks try again."""
        if self._team.size == 1 or not has_missing_file(error):
            return False
        if any(size_if_present(self._storage, f"{DATA}/{name}") != size for name, size in opened.entry.sizes().items()):
            return False
        if time.monotonic() > self._deadline:
            raise CheckpointError(
                f"Rank 0 sees files of {opened.source} that another rank does not. Do they share a disk?"
            )
        time.sleep(0.5)
        return True
