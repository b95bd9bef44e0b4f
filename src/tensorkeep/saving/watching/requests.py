"""The requests that `tensorkeep save` and `tensorkeep stop` leave for a job, and its answers. Only rank 0 has any."""

import contextlib
from collections import deque
from collections.abc import Callable

from tensorkeep.catalog import annotate
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.liveness import job_files, read_unless_torn
from tensorkeep.errors import CheckpointError
from tensorkeep.format.activity import REQUEST_PREFIX, Answer, Wish
from tensorkeep.storage.failures import delete_if_possible
from tensorkeep.storage.interface import Storage

_MOST_ANSWERS = 16


class Requests:
    """One thread looks for them, the training thread takes them, and the thread that saves answers them."""

    def __init__(self, job: str, on_answer: Callable[[], None]) -> None:
        self._job, self._on_answer = job, on_answer
        self.wants_stop = False
        self.for_saves: deque[tuple[str, Wish]] = deque()
        """Each with the name of its file, until the end of a step takes it."""
        self._taken: deque[tuple[int, str, Wish]] = deque()
        self._seen: set[str] = set()
        self.answers: dict[str, Answer] = {}

    def look(self, storage: Storage) -> None:
        for name in job_files(storage, REQUEST_PREFIX):
            wish = None if name in self._seen else read_unless_torn(storage, name, Wish)
            if wish is None:
                continue
            self._seen.add(name)
            delete_if_possible(storage, name)
            if wish.job != self._job:  # It was meant for an earlier one.
                continue
            if wish.action == "stop":
                self.wants_stop = True
            else:
                self.for_saves.append((name, wish))

    def take(self, step: int) -> None:
        """The first save from this step on answers those that have come."""
        while self.for_saves:
            self._taken.append((step, *self.for_saves.popleft()))

    def answer(self, step: int, catalog: Catalog, number: int) -> bool:
        """This step is saved. Returns whether it got a pin. It does not raise, since only rank 0 would know."""
        is_pinned = False
        for name, wish in self._due(step):
            answer = Answer(step, number)
            try:
                if wish.pin is not None:
                    annotate.pin(catalog, number, wish.pin)
                    is_pinned = True
            except (CheckpointError, OSError, ValueError) as error:
                answer = Answer(step, number, f"it could not be pinned: {error}")
            self._give(name, answer)
        return is_pinned

    def answer_failure(self, step: int, problem: str) -> None:
        for name, _ in self._due(step):
            self._give(name, Answer(step, problem=problem))

    def _due(self, step: int) -> list[tuple[str, Wish]]:
        due = []
        with contextlib.suppress(IndexError):
            while self._taken[0][0] <= step:
                due.append(self._taken.popleft()[1:])
        return due

    def _give(self, name: str, answer: Answer) -> None:
        self.answers = dict([*self.answers.items(), (name, answer)][-_MOST_ANSWERS:])
        self._on_answer()
