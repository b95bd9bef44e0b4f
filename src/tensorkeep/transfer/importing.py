"""Carry another tool's checkpoints into a run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec

from tensorkeep.blocks.hashing import hash_draft
from tensorkeep.blocks.payload import Draft
from tensorkeep.catalog.select import is_pin_name
from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.layouts.components import is_old_config
from tensorkeep.foreign.layouts.found import Found, Layout, is_state_dict
from tensorkeep.foreign.lazy import foreign_draft
from tensorkeep.foreign.regions import reading
from tensorkeep.format.record import ABOUT_PART, HISTORY_PART, Origin, Policy, Record, is_part_name, store_metrics
from tensorkeep.format.seal import hexdigest
from tensorkeep.format.tree import dict_node, fields
from tensorkeep.sources.history import History
from tensorkeep.storage.interface import Storage
from tensorkeep.values.settings import config_node
from tensorkeep.writing.writer import Writer


@dataclasses.dataclass
class ImportReport:
    imported: list[int] = dataclasses.field(default_factory=list)
    """Steps."""
    already_there: list[int] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    not_carried: list[str] = dataclasses.field(default_factory=list)


def import_layout(layout: Layout, target: Storage, done: Callable[[int], None]) -> ImportReport:
    report = ImportReport(problems=list(layout.problems), not_carried=list(layout.ignored))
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
            draft, content_id = _draft(found, history, report.problems)
        except CheckpointError as error:
            report.problems.append(str(error))
            continue
        finally:
            done(1)
        if content_id in there:
            report.already_there.append(step)
        elif parent and step < parent.step:
            report.problems.append(
                f"{found.place} is of step {step}, and {target.location} is past that. Import into a new run."
            )
        else:
            parent = writer.write(draft, _summary(found, content_id, catalog.policy(), parent), parent)
            there.add(content_id)
            report.imported.append(step)
    ahead = sorted({step for values in layout.curves.values() for step in values if step > last_step})
    if ahead:
        report.not_carried.append(
            f"the scores of step {', '.join(map(str, ahead[:10]))}, which no weights have reached"
        )
    return report


def _add_curves(history: History, layout: Layout, *, after: int, up_to: int) -> None:
    for name, values in layout.curves.items():
        for step in sorted(values):
            if after < step <= up_to:
                history.add(step, {name: values[step]})


def _summary(found: Found, content_id: str, policy: Policy, parent: Record | None) -> Record:
    return Record(
        step=found.step or 0,
        time=found.time,
        metrics=store_metrics(found.metrics),
        pin=found.pin if is_pin_name(found.pin) else None,
        policy=policy,
        before_break=parent.before_break if parent else [],
        origin=Origin(0, content_id, None),
    )


def _draft(found: Found, history: History, problems: list[str]) -> tuple[Draft, str]:
    """The draft, and an id that depends on its content, so that a second import knows it again."""
    with reading(found.place):
        parts = _as_parts(found.value(problems))
        draft = foreign_draft(parts)
        # The writer hashes again, to look for NaN as it goes; this pass is also what meets a bad CRC.
        hashes = [item.hashes for item in hash_draft(draft).arrays]
        identity = hexdigest(msgspec.json.encode([found.step, draft.tree, hashes]))
        try:
            config = config_node(found.config())
        except CheckpointError as error:
            config = None
            problems.append(str(error))
        provenance = config_node({**(found.provenance or {}), "imported_from": found.place.rpartition("/")[2]})
    logged = foreign_draft(history.to_part())
    reserved = {HISTORY_PART: logged.tree, ABOUT_PART: dict_node({"config": config, "provenance": provenance})}
    return Draft(dict_node(fields(draft.tree) | reserved), draft.payloads | logged.payloads), identity


def _as_parts(value: Any) -> dict[str, Any]:
    if is_state_dict(value) or not isinstance(value, dict) or not value or not all(map(is_part_name, value)):
        return {"model": value}
    return {part: item for part, item in value.items() if not (part == "config" and is_old_config(item))}
