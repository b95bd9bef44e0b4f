"""Keep the logged rows that no checkpoint holds yet in small files, so that they outlast a crash."""

import contextlib

from tensorkeep.catalog.liveness import job_files
from tensorkeep.format.activity import JOB_FOLDER, PAGE_PREFIX, Page
from tensorkeep.format.record import Record
from tensorkeep.format.seal import seal_json
from tensorkeep.saving.journal import Journal
from tensorkeep.sources.history import History, last_step_in, rows_after
from tensorkeep.storage.interface import Storage

_FULL_PAGE = 1 << 16


class Pages:
    def __init__(self, journal: Journal, storage: Storage) -> None:
        self._journal, self._storage = journal, storage
        self._history: History | None = None
        """The one that the pages are from."""
        self._last_steps: dict[str, int] = {}
        """By the name of each page."""
        self._offset = self._count = 0
        self._rows = b""
        """Of the page that is not full yet."""

    def begin_again(self) -> None:
        self._history = None

    def write(self, saved: Record | None, left_behind: Record | None, *, is_last: bool) -> None:
        """`saved` is the last durable checkpoint, and `left_behind` a later one that the job has gone back from."""
        if is_last:
            with contextlib.suppress(RuntimeError):  # The device itself may have failed.
                self._journal.read_from_device()
        if self._history is not self._journal.history:
            self._last_steps = dict.fromkeys(job_files(self._storage, PAGE_PREFIX), -1)
            self._history, self._offset, self._rows = self._journal.history, 0, b""
        saved_step = saved.step if saved else -1
        names, new = self._journal.rows_since(self._offset)
        rows = rows_after(self._rows + new, saved_step) if new else b""
        if rows:
            name = f"{JOB_FOLDER}/{PAGE_PREFIX}{self._count:08d}.json"
            after, instead_of = (record.save_id if record else None for record in (saved, left_behind))
            page = Page(after=after, instead_of=instead_of, names=names, rows=rows)
            self._storage.overwrite(name, seal_json(page))
            self._last_steps[name] = last_step_in(rows)
            self._count += len(rows) >= _FULL_PAGE
            self._rows = rows if len(rows) < _FULL_PAGE else b""
        self._offset += len(new)
        for name in [name for name, step in self._last_steps.items() if step <= saved_step]:
            self._storage.delete(name)
            del self._last_steps[name]
