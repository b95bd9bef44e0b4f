"""Start an empty run from a checkpoint that lies elsewhere."""

import contextlib
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.errors import CheckpointError, ConflictError, MismatchError, StateWarning
from tensorkeep.format.tree import KeyPath, Node, children, fields, path_text
from tensorkeep.messages import choices
from tensorkeep.resuming.choice import open_for_rank
from tensorkeep.resuming.resume import Restoration, Restored
from tensorkeep.saving.parts import user_parts
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.history import History
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.removal import read_source, read_unless_gone
from tensorkeep.sources.stored import InRun
from tensorkeep.state.fitting import fitting_paths
from tensorkeep.state.rates import ScriptRates, schedulers_in, take_last_rates
from tensorkeep.storage.interface import Storage
from tensorkeep.team.gloo import on_all_ranks
from tensorkeep.team.team import Team, agree, from_leader
from tensorkeep.values.settings import config_node

STEP = "step"


class Branch(NamedTuple):
    source: Source
    fresh: list[str]
    """The parts that keep their live state, and perhaps `STEP`."""


def checked_branch(source: Source | None, fresh: list[str], tracked: Collection[str]) -> Branch | None:
    if source is None:
        if fresh:
            raise ValueError(
                "fresh= goes with start_from=. For parts that the run's checkpoint lacks, use missing_ok=."
            )
        return None
    unknown = [name for name in fresh if name != STEP and name not in tracked]
    if unknown:
        raise ValueError(
            f"fresh names {choices(unknown)}, which is not tracked. Choose from {choices([*tracked, STEP])}."
        )
    return Branch(source, fresh)


def require_own_mirror(branch: Branch, run: Storage, mirror: Storage) -> None:
    """Raise if a new branch has kept another training's mirror. It would resume that one, and replace its backup."""
    latest = None if Catalog(run).refresh().highest else Catalog(mirror).refresh().latest()
    if latest is None:
        return
    is_another = False
    with contextlib.suppress(CheckpointError):  # The resume deals with damage, and the source may be gone by now.
        is_another = fields(InRun(mirror, latest).about_node("provenance")).get("started_from") is None
        source = read_source(target_of(branch.source), lambda opened: opened)
        is_another |= isinstance(source, InRun) and source.entry.record.training_id == latest.record.training_id
    if is_another:
        raise ConflictError(
            f"The mirror {mirror.location} holds a training that did not begin with this start_from=. Give the branch "
            "a mirror of its own. To go on with that training instead, leave start_from= out."
        )


class BranchRestoration(Restoration):
    """Restores the tracked objects that are not fresh, from a source of any kind."""

    ADVICE = "To start these afresh, add {!r} to fresh=."

    def __init__(self, team: Team, tracked: Mapping[str, Any], branch: Branch, missing_ok: Collection[str]) -> None:
        super().__init__(team, {name: part for name, part in tracked.items() if name not in branch.fresh}, missing_ok)
        self._tracked, self._branch = tracked, branch

    def carry_out(self) -> Restored:
        """Collective. The source has no substitute, so damage in it raises."""
        # A scheduler that starts afresh needs the learning rates that the script gave its optimizer.
        fresh_schedulers = schedulers_in(part for name, part in self._tracked.items() if name in self._branch.fresh)
        rates = ScriptRates(fresh_schedulers)
        self.keeping_rates = rates.groups.keys()
        opened = self._open()
        restored = on_all_ranks(self._team, partial(read_unless_gone, opened, self.attempt))
        rates.put_back()
        # An optimizer that starts afresh takes the rates of its restored scheduler.
        fresh_parts = [part for name, part in self._tracked.items() if name not in restored.parts]
        for scheduler in schedulers_in(self._tracked[name] for name in restored.parts):
            if any(scheduler.optimizer is part for part in fresh_parts):
                take_last_rates(scheduler)
        restored.plan.warnings += self._left_behind(opened)
        history = History() if STEP in self._branch.fresh else restored.history
        return restored._replace(history=history, started_from=self._describe(opened))

    def first_step(self, restored: Restored) -> int:
        if STEP in self._branch.fresh:
            return 0
        return _step_of(restored.opened) or 0

    def _open(self) -> Opened:
        """A name such as `RUN@best` may change its meaning, so all ranks take what it means to rank 0."""
        team = self._team
        opened = on_all_ranks(team, partial(read_source, target_of(self._branch.source), lambda opened: opened))
        if not isinstance(opened, InRun):
            return opened
        entry = from_leader(team, lambda: opened.entry)
        return open_for_rank(opened.storage, entry, team)

    def _plan(self, opened: Opened) -> Restored:
        if isinstance(opened, InRun):
            return super()._plan(opened)
        restore = self._new_restore(opened)
        restore.plan.missing_ok = self._missing_ok
        paths = self._find_parts(opened)
        for name, path in paths.items():
            restore.into(self._parts[name], _node_at(opened.tree, path), path or (name,))
        plan = restore.finish()
        if _step_of(opened) is None and STEP not in self._branch.fresh:
            plan.warnings.append(StateWarning(f"{opened.source} names no step, so the run starts at step 0."))
        return Restored(opened, plan, list(paths), None, History(), None)

    def _find_parts(self, opened: Opened) -> dict[str, KeyPath]:
        """Where each part lies in a file. One that the file has under another name is recognised by its contents."""
        stored = fields(opened.tree)
        paths: dict[str, KeyPath] = {name: (name,) for name in self._parts if name in stored}
        for name in [name for name in self._parts if name not in stored]:
            fitting = [path for path in fitting_paths(opened.tree, self._parts[name]) if path not in paths.values()]
            if len(fitting) > 1:
                raise MismatchError.before_any_change(
                    f"Several parts of {opened.source} fit {name!r}: {choices(map(path_text, fitting))}",
                    " Track it under one of those names, or fill it with load_into(part=...) and add it to fresh=.",
                )
            if fitting:
                paths[name] = fitting[0]
        lacking = [name for name in self._parts if name not in paths and name not in self._missing_ok]
        if lacking:
            raise MismatchError.before_any_change(
                f"Nothing in {opened.source} fits {choices(lacking)}",
                f" It has {choices(stored)}.",
                f" {self.ADVICE.format(lacking)}",
            )
        return paths

    def _left_behind(self, opened: Opened) -> list[Warning]:
        """Warn of the source's live objects that no rank tracks. Collective."""
        tracked = agree(self._team, set(self._tracked), lambda names: set().union(*names))
        left = [name for name, is_live in user_parts(opened.tree).items() if is_live and name not in tracked]
        if not left:
            return []
        return [StateWarning(f"{opened.source} has {choices(left)}, which is not tracked, so this run will lack it.")]

    def _describe(self, opened: Opened) -> Node:
        save_id = opened.entry.record.save_id if isinstance(opened, InRun) else None
        return config_node(
            {"source": opened.source, "step": _step_of(opened), "id": save_id, "fresh": self._branch.fresh}
        )


def _node_at(node: Node, path: KeyPath) -> Node:
    for name in path:
        node = dict(children(node))[name]
    return node


def _step_of(opened: Opened) -> int | None:
    """A file has no step of its own, but may have a counter such as `global_step` among its values."""
    from tensorkeep.tools.import_step import COUNTER_KEYS  # It brings the readers of other tools' files.

    counters = [opened.step, *map(fields(opened.tree).get, COUNTER_KEYS)]
    return next((counter for counter in counters if type(counter) is int and counter >= 0), None)
