"""Carry another tool's checkpoints into a run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec

from tensorkeep.blocks.hashing import hash_draft
from tensorkeep.blocks.payload import Draft
from tensorkeep.catalog.select import is_pin_name
from tensorkeep.errors import CheckpointError, warn
from tensorkeep.foreign.failures import reading
from tensorkeep.foreign.layouts.configs import is_old_config
from tensorkeep.foreign.layouts.layout import ForeignCheckpoint, Layout, is_state_dict
from tensorkeep.foreign.lazy import foreign_draft
from tensorkeep.foreign.omissions import draft_with_omissions, warn_of_left_out
from tensorkeep.foreign.open_file import FileValue
from tensorkeep.format.record import ABOUT_PART, HISTORY_PART, Origin, Policy, Record, is_part_name, store_metrics
from tensorkeep.format.seal import hexdigest
from tensorkeep.format.tree import dict_node, fields
from tensorkeep.sources.history import History
from tensorkeep.storage.interface import Storage
from tensorkeep.tools.import_step import StepChoice, choose_step
from tensorkeep.values.secrets import paths_of_secrets, secrets_warning
from tensorkeep.values.settings import config_node
from tensorkeep.writing.writer import Writer


@dataclasses.dataclass
class ImportReport:
    """What `--json` prints. The checkpoints are given by their steps."""

    imported: list[int] = dataclasses.field(default_factory=list)
    already_there: list[int] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    not_carried: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


def import_layout(
    layout: Layout, target: Storage, done: Callable[[int], None], choice: StepChoice = None
) -> ImportReport:
    """Save each checkpoint that `target` lacks. `done` is called with 1 after each has been read."""
    report = ImportReport(not_carried=list(layout.ignored), notes=choose_step(layout, choice))
    problems = list(layout.problems)
    writer, history = Writer(target), History()
    catalog = writer.committer.take_over()
    there = {entry.record.save_id for entry in catalog.entries() + catalog.removed_entries()}
    latest = catalog.latest()
    parent = latest.record if latest else None
    for found in layout.checkpoints:
        for step, row in found.log.items():
            layout.log(step, row)
    last_step = -1
    for found in layout.checkpoints:
        step = found.step or 0
        _add_curves(history, layout, after=last_step, up_to=step)
        history.add(step, found.metrics)
        last_step = step
        try:
            draft, content_id = _draft(found, history, problems, report.not_carried)
        except CheckpointError as error:
            problems.append(error)
            continue
        finally:
            done(1)
        if content_id in there:
            report.already_there.append(step)
        elif parent and step < parent.step:
            finding = f"{found.place} is of step {step}, and {target.location} is past that"
            problems.append(CheckpointError(f"{finding}. Import into a new run."))
        else:
            parent = writer.write(draft, _summary(found, content_id, catalog.policy(), parent), parent)
            there.add(content_id)
            report.imported.append(step)
    report.not_carried += _scores_not_carried(layout, last_step)
    report.problems = list(map(str, problems))
    return report


def _scores_not_carried(layout: Layout, last_step: int) -> list[str]:
    lines = []
    ahead = sorted({step for values in layout.curves.values() for step in values if step > last_step})
    if ahead:
        lines.append(f"the scores of step {', '.join(map(str, ahead[:10]))}, which no weights have reached")
    array_scores = layout.array_scores.union(*(found.array_scores for found in layout.checkpoints))
    lines += [f"the score {name!r} as a metric, since it is an array" for name in sorted(array_scores)]
    return lines


def _add_curves(history: History, layout: Layout, *, after: int, up_to: int) -> None:
    for name, values in layout.curves.items():
        for step in sorted(values):
            if after < step <= up_to:
                history.add(step, {name: values[step]})


def _summary(found: ForeignCheckpoint, content_id: str, policy: Policy, parent: Record | None) -> Record:
    return Record(
        step=found.step or 0,
        time=found.time,
        metrics=store_metrics(found.metrics),
        pin=found.pin if is_pin_name(found.pin) else None,
        policy=policy,
        # An import goes on only from earlier imports.
        since=parent.sequence + 1 if parent and not (parent.origin and parent.origin.number == 0) else 0,
        origin=Origin(0, content_id, None),
    )


def _draft(
    found: ForeignCheckpoint, history: History, problems: list[CheckpointError], not_carried: list[str]
) -> tuple[Draft, str]:
    """The draft, and an id that depends on its content, so that a second import knows it again."""
    with reading(found.place):
        read = found.read(problems)
        draft, omissions = draft_with_omissions(FileValue(_as_parts(read.value), read.files))
        warn_of_left_out(read)
        for warning in secrets_warning(paths_of_secrets(draft.tree)):
            warn(warning)
        not_carried += read.left_out
        for omission in omissions:
            warn(omission.warning())
            not_carried.append(omission.describe())
        # The writer hashes again, to look for NaN as it goes; this pass is also what meets a bad CRC.
        hashes = [item.hashes for item in hash_draft(draft).arrays]
        identity = hexdigest(msgspec.json.encode([found.step, draft.tree, hashes]))
        try:
            config = config_node(found.config())
        except CheckpointError as error:
            config = None
            problems.append(error)
        provenance = config_node({**(found.provenance or {}), "imported_from": found.place.rpartition("/")[2]})
    logged = foreign_draft(history.to_part())
    reserved = {HISTORY_PART: logged.tree, ABOUT_PART: dict_node({"config": config, "provenance": provenance})}
    return Draft(dict_node(fields(draft.tree) | reserved), draft.payloads | logged.payloads), identity


def _as_parts(value: Any) -> dict[str, Any]:
    """A dict whose keys can name parts gives those parts. Anything else becomes the part `model`."""
    if is_state_dict(value) or not isinstance(value, dict) or not value or not all(map(is_part_name, value)):
        return {"model": value}
    return {part: item for part, item in value.items() if not (part == "config" and is_old_config(item))}
