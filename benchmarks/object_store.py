"""A MinIO server on loopback, for the benchmarks that use `s3://bucket`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from tests.support.servers import Minio, Proxy, client_settings


@contextlib.contextmanager
def minio_server(folder: Path) -> Iterator[Minio]:
    """Serve a bucket from the folder. Clients that are made inside the block talk to it."""
    server = Minio(folder)
    try:
        with mock.patch.dict(os.environ, client_settings(server.port)):
            yield server
    finally:
        server.stop()


@contextlib.contextmanager
def through_proxy(server: Minio) -> Iterator[Proxy]:
    """Clients that are made inside the block go through a proxy, which counts their bytes and can slow them down."""
    proxy = Proxy(server.port)
    try:
        with mock.patch.dict(os.environ, client_settings(proxy.server_port)):
            yield proxy
    finally:
        proxy.stop()
