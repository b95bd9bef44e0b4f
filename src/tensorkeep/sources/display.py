"""Lay out a run or a checkpoint for a person, as text or as HTML. That must neither fail nor hang."""

import copy
import datetime
import html
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkeep.format.tree import fields, loaded_size
from tensorkeep.messages import format_size
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.removal import read_unless_gone
from tensorkeep.sources.stored import InRun
from tensorkeep.sources.text import abridged, printable, table_lines
from tensorkeep.storage.patience import PATIENCE, Glance, impatient
from tensorkeep.values.compare import small_values
from tensorkeep.values.long_lists import tensor_count
from tensorkeep.values.secrets import redacted

_MAX_ROWS = 20
_MAX_CELL = 100
MAX_METRICS = 6


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


Section = TextTable | str


def read_in_time(read: Callable[[], list[Section]]) -> list[Section]:
    """What `read` gives, or else a sentence that says why it gave nothing."""
    try:
        return Glance(read).result(PATIENCE)
    except TimeoutError:
        return [f"It could not be read within {PATIENCE:g} s."]
    except Exception as error:
        return [f"It cannot be read: {error}"]


def format_time(moment: datetime.datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def as_text(title: str, sections: Sequence[Section]) -> str:
    lines = [title]
    for section in sections:
        if isinstance(section, str):
            lines.append(printable(section))
        else:
            lines += table_lines(_cells(section))
    return "\n".join(lines)


def as_html(title: str, sections: Sequence[Section]) -> str:
    blocks = [f"<p>{_element('b', title)}</p>"]
    for section in sections:
        if isinstance(section, str):
            blocks.append(_element("p", section))
            continue
        header, *rows = _cells(section)
        body = "".join(_html_row("td", row) for row in rows)
        blocks.append(f"<table><thead>{_html_row('th', header)}</thead><tbody>{body}</tbody></table>")
    # Without these classes, Jupyter would typeset whatever stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _cells(table: TextTable) -> list[list[str]]:
    """The header and the rows. A long table loses its middle, and a long text its end."""
    rows = list(table.rows)
    if len(rows) > _MAX_ROWS:
        gap = [f"({len(rows) - _MAX_ROWS:,} more)", *[""] * (len(table.header) - 1)]
        rows[_MAX_ROWS // 2 : -_MAX_ROWS // 2] = [gap]
    return [[abridged(cell, _MAX_CELL) for cell in row] for row in (table.header, *rows)]


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(_element(tag, cell) for cell in cells)}</tr>"


def _element(tag: str, text: str) -> str:
    """All text passes through here, since names, configs and messages come from users and their files."""
    return f"<{tag}>{html.escape(printable(text))}</{tag}>"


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
    if opened.ailment:
        facts.append("healthy=False")
    if opened.record:  # Only a record names the parts without a read.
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
    if opened.ailment:
        rows.append(["unhealthy", opened.ailment])
    rows += [[name, f"{value:.5g}"] for name, value in opened.metrics.items()]
    contents = read_in_time(lambda: read_unless_gone(_own_copy(opened), _contents))
    return as_html(f"Checkpoint {opened.source}", [TextTable(["", ""], rows), *contents])


def _own_copy(opened: Opened) -> Opened:
    """The reading thread may outlive the call, so it must not fill the caches that the user's reads go through."""
    if isinstance(opened, InRun):
        return InRun(impatient(opened.storage), opened.entry)
    return copy.copy(opened)


def _contents(opened: Opened) -> list[Section]:
    parts = fields(opened.tree) or {"value": opened.tree}
    rows = [[name, f"{tensor_count(node):,}", format_size(loaded_size(node))] for name, node in parts.items()]
    sections: list[Section] = [TextTable(["part", "tensors", "size"], rows)]
    config = redacted(opened.about_node("config"))
    if config is not None:
        sections.append(TextTable(["config", ""], [[".".join(path), text] for path, text in small_values(config)]))
    return sections
