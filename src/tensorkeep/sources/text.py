"""Make names and values fit to print, for the command line and for what a `Run` or a `Checkpoint` shows."""

from collections.abc import Collection, Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def abridged(text: str, max_length: int | None) -> str:
    if max_length is None or len(text) <= max_length:
        return text
    return text[: max_length - 3] + "..."


def abridged_path(text: str, max_length: int | None) -> str:
    """Keep the end, which is where paths differ."""
    return abridged(text[::-1], max_length)[::-1]


def table_lines(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Printable lines with aligned columns. `right` holds the positions of those that are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [_table_line(row, widths, right) for row in cells]


def _table_line(row: Sequence[str], widths: Sequence[int], right: Collection[int]) -> str:
    padded = []
    for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
        padded.append(cell.rjust(width) if column in right else cell.ljust(width))
    return "  ".join(padded).rstrip()
