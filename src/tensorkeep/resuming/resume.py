"""Restore the tracked objects from one checkpoint, on all ranks together."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from tensorkeep.errors import CheckpointError, MismatchError
from tensorkeep.format.record import RNG_PART
from tensorkeep.format.tree import Node, fields
from tensorkeep.loader.randomness import derive, seed_all
from tensorkeep.messages import choices
from tensorkeep.resuming.portion import portion_of
from tensorkeep.sources.history import History, stored_history
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.stored import InRun
from tensorkeep.state import generators
from tensorkeep.state.plan import Plan
from tensorkeep.state.restore import Restore
from tensorkeep.team.gloo import on_all_ranks
from tensorkeep.team.team import Team


class Restored(NamedTuple):
    """A checkpoint, and all that is read from it before any live object changes."""

    opened: Opened
    plan: Plan
    parts: list[str]
    generator_state: dict[str, Any] | None
    history: History
    config: Node
    started_from: Node = None
    """What its provenance says of the source that its run began with."""


class Restoration:
    """One resume, which may take several attempts. It knows which objects the failed ones have changed."""

    ADVICE = "To start these afresh, call resume(missing_ok={!r})."

    def __init__(self, team: Team, parts: Mapping[str, Any], missing_ok: Collection[str]) -> None:
        self._team, self._parts, self._missing_ok = team, parts, missing_ok
        self.partly_filled: set[str] = set()
        """The parts that an attempt has begun to change, and that no attempt has completed."""
        self.keeping_rates: Collection[int] = ()
        """The ids of the parameter groups that keep their live learning rates."""

    def attempt(self, opened: Opened) -> Restored:
        # Planning has exchanges of its own, so damage to one rank's part of the index must be known before.
        on_all_ranks(self._team, lambda: opened.tree)
        restored = on_all_ranks(self._team, partial(self._plan, opened))
        on_all_ranks(self._team, partial(self._read, restored))
        on_all_ranks(self._team, partial(self._apply, restored))
        return restored

    @contextlib.contextmanager
    def reporting_changes(self) -> Iterator[None]:
        """If the objects have been partly filled, say so in any error that is raised."""
        try:
            yield
        except CheckpointError as error:
            if not self.partly_filled:
                raise
            message = error.without_assurance if isinstance(error, MismatchError) else None
            raise type(error)(
                f"{message or error}\nThe tracked objects are now partly filled, so the Run saves nothing "
                "until a resume succeeds."
            ) from error

    def _plan(self, opened: Opened) -> Restored:
        assert isinstance(opened, InRun)
        stored = fields(opened.tree)
        # An object that an earlier attempt has half filled can no longer start afresh.
        may_lack = set(self._missing_ok) - self.partly_filled
        lacking = [name for name in self._parts if name not in stored and name not in may_lack]
        if lacking:
            raise MismatchError.before_any_change(
                f"{opened.source} has no part {choices(lacking)}",
                f" It has {choices(stored)}.",
                f" {self.ADVICE.format(lacking)}",
            )
        present = {name: live for name, live in self._parts.items() if name in stored}
        portion = portion_of(opened, self._team, present, may_lack)
        restore = self._new_restore(opened)
        restore.plan.warnings, restore.plan.uneven_boxes = portion.warnings, portion.uneven_boxes
        restore.plan.missing_ok, restore.plan.regrouped = may_lack, portion.regrouped
        restore.plan.same_ranks = self._team.size > 1 and not self._has_other_ranks(opened)
        parts = list(portion.parts)
        for name, node in portion.parts.items():
            restore.into(self._parts[name], node, (name,))
        plan = restore.finish()
        generator_state = opened.decoder().load(opened.reserved(RNG_PART))
        # Only rank 0 stores the curves and the config.
        leader = InRun(opened.storage, opened.entry, opened.fetcher) if self._team.rank > 0 else opened
        config = leader.about_node("config")
        started_from = fields(leader.about_node("provenance")).get("started_from")
        return Restored(opened, plan, parts, generator_state, stored_history(leader), config, started_from)

    def _new_restore(self, opened: Opened) -> Restore:
        plan = Plan(opened.contents, resuming=True)
        plan.keeping_rates = self.keeping_rates
        return Restore(plan)

    def _read(self, restored: Restored) -> None:
        try:
            restored.plan.read_live()
        finally:
            if restored.plan.touched:
                self.partly_filled.update(restored.parts)

    def _apply(self, restored: Restored) -> None:
        self.partly_filled.update(restored.parts)
        try:
            restored.plan.apply()
        except MismatchError:
            raise
        except Exception as error:
            source = restored.opened.source
            raise MismatchError(f"A tracked object refused its state from {source}: {error!r}") from error
        if restored.generator_state:  # These come last, since `load_state_dict` may draw random numbers.
            generators.set_global_state(restored.generator_state)
            if self._has_other_ranks(restored.opened):
                seed = derive(int(torch.randint(2**62, (), device="cpu")), self._team.rank)
                torch.manual_seed(seed)  # This also seeds the accelerators.
                seed_all(seed)
        self.partly_filled.clear()

    def _has_other_ranks(self, opened: Opened) -> bool:
        return isinstance(opened, InRun) and opened.entry.record.ranks != self._team.size
