"""Choose a checkpoint and restore the tracked objects from it, passing over damage."""

import functools
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from tensorkeep.blocks.damage import has_missing_file
from tensorkeep.blocks.tree import Node, fields
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.commit import Committer
from tensorkeep.catalog.names import DATA, DATA_NAME, number_of
from tensorkeep.catalog.notes import Entry
from tensorkeep.catalog.record import RNG_PART
from tensorkeep.catalog.select import current_line, select
from tensorkeep.catalog.stored import source_name
from tensorkeep.errors import CheckpointError, DamagedError, MismatchError, NotFoundError, bullet_lines, choices, warn
from tensorkeep.run.recovery import Recovery
from tensorkeep.run.resharding import settle_rank_state
from tensorkeep.sources.history import History, stored_history
from tensorkeep.sources.stored import InRun
from tensorkeep.state import generators
from tensorkeep.state.loader.randomness import derive, seed_all
from tensorkeep.state.plan import Plan
from tensorkeep.state.restore import Restore
from tensorkeep.storage.interface import size_if_present
from tensorkeep.writing.team import Team, agree, from_leader


class Resumption:
    """One call of `resume`. Rank 0 chooses, and all ranks agree on whether what it chose is whole."""

    def __init__(
        self,
        committer: Committer,
        team: Team,
        parts: Mapping[str, Any],
        missing_ok: Collection[str],
        patience: float,
        recovery: Recovery | None,
    ) -> None:
        self.storage, self.list_run, self.team = committer.storage, committer.take_over, team
        self.parts, self.missing_ok = parts, missing_ok
        self._deadline = time.monotonic() + patience
        self._recovery = recovery
        self.partly_filled: set[str] = set()
        self._damage: dict[int, str] = {}
        self._reported: set[int] = set()
        self._plan: Plan | None = None
        self._restored: list[str] = []
        self._rng: Any = None
        self.history = History()
        self.config: Node = None
        self.warnings: list[Warning] = []

    def run(self, at: str | None) -> InRun | None:
        """The checkpoint that was restored, or None for a new run."""
        try:
            while True:
                entry, passed_over = from_leader(self.team, lambda: self._choose(at))
                for damage in passed_over:
                    mirror = ", or the mirror's copy" if self._recovery else ""
                    warn(f"{damage}\nResuming from an earlier checkpoint{mirror}.")
                if entry is None:
                    return None
                opened = InRun(self.storage, entry, rank=self.team.rank if entry.record.ranks == self.team.size else 0)
                if self._restore(opened):
                    return opened
        except CheckpointError as error:
            if not self.partly_filled:
                raise
            message = str(error).replace("; nothing was changed", "")
            raise type(error)(
                f"{message}\nThe tracked objects are now partly filled, so the Run saves nothing "
                "until a resume succeeds."
            ) from error

    def _choose(self, at: str | None) -> tuple[Entry | None, list[str]]:
        """The checkpoint to try next, and the damage that it is the first to pass over."""
        catalog = self.list_run()
        while self._recovery and self._recovery.fetch(self._sound(catalog, at), None if at == "latest" else at):
            catalog = self.list_run()
        if at not in (None, "latest"):
            entry = select(catalog, str(at))
            if entry.number in self._damage:
                raise DamagedError(self._damage[entry.number])
            if entry.thinned:
                raise NotFoundError(
                    f"{source_name(self.storage, entry.number)} is thinned: it holds only {choices(entry.user_parts)}. "
                    "Use load_into for its weights, or resume from a whole checkpoint."
                )
            return entry, []
        whole = [entry for entry in catalog.entries() if not entry.thinned]
        sound = self._sound(catalog, at)
        floor = sound[-1].number if sound else 0
        damage = {entry.number: self._damage[entry.number] for entry in whole if entry.number in self._damage}
        damage |= {n: str(error) for n, error in (catalog.unreadable | self._lost(catalog)).items() if n > floor}
        if sound:
            unseen = [damage[n] for n in sorted(damage, reverse=True) if n not in self._reported]
            self._reported.update(damage)
            while self._recovery and self._recovery.notices:
                self.warnings.append(UserWarning(self._recovery.notices.pop(0)))
            return sound[-1], unseen
        if damage:
            raise DamagedError(
                f"Every checkpoint of {self.storage.location} that could be resumed is damaged:"
                f"{bullet_lines(' '.join(damage[n].split()) for n in sorted(damage, reverse=True))}\n"
                "Restore its files from a copy, or train into another folder."
            )
        if catalog.entries():
            raise NotFoundError(
                f"{self.storage.location} holds only thinned checkpoints. Use load_into for their weights."
            )
        if at is not None:
            select(catalog, at)
        return None, []

    def _sound(self, catalog: Catalog, at: str | None) -> list[Entry]:
        """What could be resumed here, as far as is known."""
        entries = catalog.entries()
        if at not in (None, "latest"):
            try:
                entries = [select(catalog, str(at))]
            except (NotFoundError, DamagedError):
                entries = []
        sound = [entry for entry in entries if not entry.thinned and entry.number not in self._damage]
        line = set(current_line(entries))
        # A rollback had its reason, so what it left behind is the last resort.
        return [entry for entry in sound if entry in line] or sound

    def _lost(self, catalog: Catalog) -> dict[int, DamagedError]:
        """Data far past the highest record means that records have been deleted."""
        numbers = [number_of(name, DATA_NAME) or 0 for name in self.storage.names(DATA)]
        if max(numbers, default=0) <= catalog.highest + 1 or max(numbers) <= self.list_run().highest + 1:
            return {}
        return {max(numbers): DamagedError(f"the record of {source_name(self.storage, max(numbers))} is missing")}

    def _restore(self, opened: InRun) -> bool:
        with self.team.failing_together():
            for step in (self._prepare, self._read):
                if damage := agree(self.team, _damage_in(step, opened), _first):
                    if not from_leader(self.team, functools.partial(self._is_only_unseen, opened, damage)):
                        self._damage[opened.entry.number] = str(damage)
                    return False
            self._apply(opened)
            agree(self.team, None, _first)
        return True

    def _is_only_unseen(self, opened: InRun, damage: DamagedError) -> bool:
        """A network file system may show a new file to some ranks late. Then the others try again."""
        files = opened.entry.sizes().items() if self.team.size > 1 and has_missing_file(damage) else None
        if not files or any(size_if_present(self.storage, f"{DATA}/{name}") != size for name, size in files):
            return False
        if time.monotonic() > self._deadline:
            raise CheckpointError(
                f"Rank 0 sees files of {opened.source} that another rank does not. Do they share a disk?"
            )
        time.sleep(0.5)
        return True

    def _prepare(self, opened: InRun) -> None:
        stored = fields(opened.tree)
        allowed = set(self.missing_ok) - self.partly_filled
        if lacking := [name for name in self.parts if name not in stored and name not in allowed]:
            raise MismatchError(
                f"{opened.source} has no part {choices(lacking)}; nothing was changed. It has {choices(stored)}. "
                f"To start these afresh, call resume(missing_ok={lacking!r})."
            )
        restore = Restore(Plan(opened.contents, resuming=True))
        restore.plan.same_ranks = opened.entry.record.ranks == self.team.size > 1
        afresh: set[str] = set()
        if opened.entry.record.ranks != self.team.size:
            afresh, restore.plan.warnings = settle_rank_state(opened, self.team.size, self.parts, allowed)
        self._restored = [name for name in self.parts if name in stored and name not in afresh]
        for name in self._restored:
            restore.into(self.parts[name], stored[name], (name,))
        self._plan = restore.finish()
        self._rng = opened.decoder().load(opened.reserved(RNG_PART))
        leaders = InRun(self.storage, opened.entry, opened.fetcher) if self.team.rank else opened
        self.history, self.config = stored_history(leaders), leaders.about_node("config")

    def _read(self, opened: InRun) -> None:
        assert self._plan
        try:
            self._plan.read_live()
        finally:
            if self._plan.touched:
                self.partly_filled.update(self._restored)

    def _apply(self, opened: InRun) -> None:
        assert self._plan
        self.partly_filled.update(self._restored)
        try:
            self._plan.apply()
        except Exception as error:
            raise MismatchError(f"A tracked object refused its state from {opened.source}: {error!r}") from error
        if self._rng:  # last, since `load_state_dict` may draw random numbers
            generators.set_global_state(self._rng)
            if opened.entry.record.ranks != self.team.size:
                seed = derive(int(torch.randint(2**62, (), device="cpu")), self.team.rank)
                torch.manual_seed(seed)  # for the accelerators
                seed_all(seed)
        self.partly_filled.clear()
        self.warnings += self._plan.warnings


def _damage_in(step: Callable[[InRun], None], opened: InRun) -> DamagedError | None:
    try:
        step(opened)
    except DamagedError as error:
        return error
    return None


def _first(reports: list[DamagedError | None]) -> DamagedError | None:
    return next(filter(None, reports), None)
