"""A prefix in an S3, Google Cloud or Azure bucket."""

import contextlib
import errno
import itertools
import os
import posixpath
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tensorkeep.errors import CheckpointError
from tensorkeep.storage import providers
from tensorkeep.storage.failures import UnreachableError
from tensorkeep.storage.interface import Chunk, Chunks, Stat, Storage

Result = TypeVar("Result")

_PART = 16 << 20  # at most 10,000 parts, so 167 GB a file
_PARTS_IN_FLIGHT = 4
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound|bucket does not exist")
_DENIED = re.compile(r"\b40[13] [A-Z]|Expired|InvalidToken|HEAD .* 400 Bad")  # S3's bare answer to a lapsed token
_FINAL = re.compile(r"status code: 4(?!08|09|29)\d\d|redirect")

_clients: dict[tuple[Any, ...], Any] = {}
_connecting = threading.Lock()


class ObjectFolder:
    remote = True

    def __init__(self, url: str, patience: float) -> None:
        """`patience`: the seconds for which a request that makes no progress is tried again."""
        self._scheme, _, rest = url.partition("://")
        self._bucket, _, prefix = rest.partition("/")
        self._prefix, self._patience = prefix.strip("/"), patience
        self.location = self.identity = url.rstrip("/")
        self._checked = False

    def prepare(self, folders: Sequence[str]) -> None:
        if not self._checked:
            probe = f".tensorkeep-probe-{os.urandom(8).hex()}"
            self.publish(probe, b"first", "")
            overwritten = self.publish(probe, b"second", "")
            self.delete(probe)
            if overwritten:
                raise CheckpointError(
                    f"{self.location} ignores conditional put, so two writers could overwrite each other. "
                    "Upgrade the server, or use another store. It can still be read."
                )
            self._checked = True

    def names(self, folder: str) -> list[str]:
        listing = self._ask(lambda store: store.list_with_delimiter(self._key(folder) or None))
        return [
            posixpath.basename(key) for key in (*(o["path"] for o in listing["objects"]), *listing["common_prefixes"])
        ]

    def stat(self, name: str) -> Stat | None:
        if self._key(name):
            try:
                found = self._ask(lambda store: store.head(self._key(name)))
                return Stat(found["size"], found["last_modified"].timestamp(), False)
            except FileNotFoundError:
                pass
        # The answer to HEAD has no body, so only a listing tells a missing file from a missing bucket.
        return Stat(0, 0, True) if self.names(name) else None

    def size(self, name: str) -> int:
        return int(self._ask(lambda store: store.head(self._key(name)))["size"])

    def read(self, name: str) -> bytes:
        return self._ask(lambda store: bytes(store.get(self._key(name)).bytes()))

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        import numpy as np

        if length := sum(map(len, buffers)):
            data = np.frombuffer(
                self._ask(lambda store: store.get_range(self._key(name), start=offset, length=length)), np.uint8
            )
            if len(data) != length:
                raise EOFError(name)
            for buffer in buffers:
                np.frombuffer(buffer, np.uint8)[:], data = data[: len(buffer)], data[len(buffer) :]

    def write(self, name: str, chunks: Chunks, head: Callable[[], bytes] | None = None) -> None:
        if head is None:
            self._upload(name, chunks)
            return
        with tempfile.TemporaryFile() as spool:  # the first part cannot be sent until the last is known
            spool.writelines(chunks())
            spool.seek(0)
            spool.write(head())

            def spooled() -> Iterator[Chunk]:
                spool.seek(0)
                return iter(lambda: spool.read(_PART), b"")

            self._upload(name, spooled)

    def publish(self, name: str, data: bytes, temporary: str) -> bool:
        def create(store: Any) -> bool:
            from obstore.exceptions import AlreadyExistsError, PreconditionError

            try:
                store.put(self._key(name), data, mode="create", use_multipart=False)
            except (AlreadyExistsError, PreconditionError):
                # S3 also says this while another put is under way, which may yet fail.
                if self.stat(name) is None:
                    raise ConnectionError("a competing put has not finished") from None
                return False
            return True

        return self._ask(create)

    def put(self, name: str, chunks: Chunks, *, overwrite: bool) -> None:
        if overwrite:
            self._upload(name, chunks)
            return
        self.prepare(())
        data = b"".join(chunks())  # a multipart upload cannot be conditional
        if not self.publish(name, data, "") and self.read(name) != data:
            raise FileExistsError(name)

    def link(self, name: str, source: Storage, source_name: str) -> bool:
        return False

    def sync(self, folder: str) -> None:
        """A put is durable when it is answered."""

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._ask(lambda store: store.delete(self._key(name)))

    def free_bytes(self) -> int | None:
        return None

    def _key(self, name: str) -> str:
        return posixpath.join(self._prefix, name).strip("/")

    def _upload(self, name: str, chunks: Chunks) -> None:
        furthest, progress = 0, [time.monotonic()]
        failures: list[BaseException] = []

        def counted() -> Iterator[Chunk]:
            nonlocal furthest
            sent = 0
            try:
                for chunk in chunks():
                    if (sent := sent + len(chunk)) > furthest:
                        furthest, progress[0] = sent, time.monotonic()
                    yield chunk
            except Exception as error:  # ours, and no reason to try again
                failures.append(error)
                raise

        def send(store: Any) -> None:
            rest, first, size = counted(), [], 0
            try:
                while size <= _PART and (chunk := next(rest, None)) is not None:
                    first.append(chunk)
                    size += len(chunk)
                if size <= _PART:
                    store.put(self._key(name), b"".join(first), use_multipart=False)
                else:
                    body = itertools.chain(first, rest)
                    store.put(self._key(name), body, chunk_size=_PART, max_concurrency=_PARTS_IN_FLIGHT)
            except Exception:
                if not failures:
                    raise

        self._ask(send, progress)
        if failures:
            raise failures[0]

    def _ask(self, request: Callable[[Any], Result], progress: list[float] | None = None) -> Result:
        progress, renewed = progress or [time.monotonic()], False
        for attempt in itertools.count():
            store = self._client()
            try:
                return request(store)
            except CheckpointError:
                raise
            except Exception as error:
                text = str(error)
                missing = isinstance(error, FileNotFoundError) or type(error).__name__ == "NotFoundError"
                cause = _safe_cause(text)
                if _NO_BUCKET.search(text):
                    raise OSError(
                        f"the bucket {self._bucket} does not exist. Create it, or check its name and the endpoint"
                    ) from None
                if missing and "NoSuchUpload" not in text:
                    raise FileNotFoundError(errno.ENOENT, "no such object in the bucket") from None
                if re.search(r"InvalidRange|\b416 [A-Z]", text):
                    raise EOFError(cause) from None
                if _DENIED.search(text):
                    if renewed:
                        raise PermissionError(
                            f"access is denied ({cause}). Check the credentials and the bucket's policy"
                        ) from None
                    renewed = True  # they may have been replaced where they came from
                    self._client(renew=True)
                    continue
                if not missing and (
                    _FINAL.search(text) or not (isinstance(error, OSError) or type(error).__name__ == "GenericError")
                ):
                    raise OSError(f"{cause}. Check the URL, the region and the endpoint") from None
                if (left := progress[0] + self._patience - time.monotonic()) <= 0:
                    raise UnreachableError(f"no progress for {self._patience:g} s: {cause}") from None
            time.sleep(min(0.1 * 2 ** min(attempt, 6), left))
        raise AssertionError

    def _client(self, *, renew: bool = False) -> Any:
        """Shared, since finding credentials is slow, but not across a fork or a change of settings."""
        settings = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
        key = self._scheme, self._bucket, self._patience, os.getpid(), *settings
        with _connecting:
            if renew or key not in _clients:
                try:
                    _clients[key] = providers.connect(self._scheme, self._bucket, self._patience / 3)
                except CheckpointError:
                    raise
                except Exception as error:
                    raise CheckpointError(
                        f"Cannot use {self.location}: {_safe_cause(str(error))}. Check the provider's settings."
                    ) from None
            return _clients[key]


def _safe_cause(text: str) -> str:
    """A server's answer can repeat the key and the session token, and a URL can hold a signature."""
    line = re.sub(r"\?\S*", "", text.split("\n")[0].split("<")[0]).strip(" :")
    code = re.search(r"<Code>(\w+)</Code>", text)
    return code[1] if code else line[-300:]
