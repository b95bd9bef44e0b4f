"""What a `Checkpoint` shows of itself."""

import copy
import datetime

from tensorkeep.format.tree import fields, loaded_size
from tensorkeep.messages import format_size
from tensorkeep.sources.display import Section, Table, as_html, format_time, impatient, read_in_time
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.removal import read_unless_gone
from tensorkeep.sources.stored import InRun
from tensorkeep.values.compare import small_values
from tensorkeep.values.long_lists import tensor_count
from tensorkeep.values.secrets import redacted

MAX_METRICS = 6


def one_line(opened: Opened) -> str:
    """This reads nothing, since logs and debuggers ask for it too."""
    facts = [repr(opened.source), f"step={opened.step}"]
    if opened.metrics:
        scores = [f"{name!r}: {value:.5g}" for name, value in opened.metrics.items()]
        if len(scores) > MAX_METRICS:
            scores[MAX_METRICS:] = ["..."]
        facts.append(f"metrics={{{', '.join(scores)}}}")
    if opened.pins:
        facts.append(f"pins={list(opened.pins)}")
    if isinstance(opened, InRun):  # Only a record names the parts without a read.
        facts += [f"parts={opened.parts}", f"size={format_size(opened.nbytes)!r}"]
    return f"Checkpoint({', '.join(facts)})"


def checkpoint_html(opened: Opened) -> str:
    rows = []
    if opened.step is not None:
        rows.append(["step", str(opened.step)])
    if opened.time is not None:
        rows.append(["saved", format_time(datetime.datetime.fromtimestamp(opened.time))])
    if opened.pins:
        rows.append(["pins", ", ".join(opened.pins)])
    rows += [[name, f"{value:.5g}"] for name, value in opened.metrics.items()]
    contents = read_in_time(lambda: read_unless_gone(_own_copy(opened), _contents))
    return as_html(f"Checkpoint {opened.source}", [Table(["", ""], rows), *contents])


def _own_copy(opened: Opened) -> Opened:
    """The reading thread may outlive the call, so it must not fill the caches that the user's reads go through."""
    if isinstance(opened, InRun):
        return InRun(impatient(opened.storage), opened.entry)
    return copy.copy(opened)


def _contents(opened: Opened) -> list[Section]:
    parts = fields(opened.tree) or {"value": opened.tree}
    rows = [[name, f"{tensor_count(node):,}", format_size(loaded_size(node))] for name, node in parts.items()]
    sections: list[Section] = [Table(["part", "tensors", "size"], rows)]
    config = redacted(opened.about_node("config"))
    if config is not None:
        sections.append(Table(["config", ""], [[".".join(path), text] for path, text in small_values(config)]))
    return sections
