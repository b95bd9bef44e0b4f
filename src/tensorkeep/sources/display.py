"""Lay out a run or a checkpoint for a person, as text or as HTML. That must neither fail nor hang."""

import datetime
import html
import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkeep.sources.text import abridged, printable, table_lines
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import open_storage

PATIENCE = 3.0
"""The seconds for which printing waits for a disk or a store."""
_MAX_ROWS = 20
_MAX_CELL = 100


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


Section = Table | str


def read_in_time(read: Callable[[], list[Section]]) -> list[Section]:
    """What `read` gives, or else a sentence that says why it gave nothing."""
    answer: queue.SimpleQueue[list[Section]] = queue.SimpleQueue()

    def attempt() -> None:
        try:
            answer.put(read())
        except Exception as error:
            answer.put([f"It cannot be read: {error}"])

    try:
        threading.Thread(target=attempt, name="tensorkeep-display", daemon=True).start()
        return answer.get(timeout=PATIENCE)
    except (queue.Empty, RuntimeError):  # No thread can start at a thread limit or at shutdown.
        return [f"It could not be read within {PATIENCE:g} s."]


def impatient(storage: Storage) -> Storage:
    """The same storage with a short timeout, so that an abandoned read does not go on retrying for minutes."""
    return open_storage(storage.location, PATIENCE) if storage.remote else storage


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


def _cells(table: Table) -> list[list[str]]:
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
