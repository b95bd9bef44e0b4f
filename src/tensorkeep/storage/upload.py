"""Send one file to an object store."""

import time
from collections.abc import Iterator
from typing import Any

from tensorkeep.storage.chunks import joined_if_small
from tensorkeep.storage.interface import Chunks

PART = 16 << 20  # An upload has at most 10,000 parts, which makes 167 GB for one file.
_PARTS_IN_FLIGHT = 4
_SMALLEST_PART = 5 << 20


class Upload:
    """The sending of one file, which keeps track of its progress over several attempts."""

    def __init__(self, key: str, chunks: Chunks) -> None:
        self.last_progress = time.monotonic()
        """When an attempt last got further than all the attempts before it."""
        self.source_error: Exception | None = None
        """What `chunks` raised, if anything. That is not the store's failure, so it is no reason to try again."""
        self._key = key
        self._chunks = chunks
        self._furthest = 0

    def send(self, store: Any, part: int = PART, in_flight: int = _PARTS_IN_FLIGHT) -> None:
        try:
            self._put(store, part, in_flight)
        except Exception:
            if self.source_error is None:
                raise

    def send_in_small_parts(self, store: Any) -> None:
        """For a slow line. Progress shows only when the store answers a part, and a small part is answered sooner."""
        self.send(store, _SMALLEST_PART, in_flight=1)

    def _put(self, store: Any, part: int, in_flight: int) -> None:
        """Send a file of up to one part in a single request, and a larger one as a multipart upload."""
        data = joined_if_small(self._watched_chunks(), part)
        if isinstance(data, bytes):
            store.put(self._key, data, use_multipart=False)
        else:
            store.put(self._key, data, chunk_size=part, max_concurrency=in_flight)

    def _watched_chunks(self) -> Iterator[bytes]:
        sent = 0
        try:
            for chunk in self._chunks():
                sent += len(chunk)
                if sent > self._furthest:
                    self._furthest = sent
                    self.last_progress = time.monotonic()
                # A copy, because obstore sends it later, when a live tensor may no longer match its hash.
                yield bytes(chunk)
        except Exception as error:
            self.source_error = error
            raise
