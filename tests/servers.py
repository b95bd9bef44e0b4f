"""A real S3 server on loopback, and a proxy that makes it misbehave."""

import contextlib
import http.client
import http.server
import io
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

KEY, SECRET = "test-access-key", "test-secret-key"
_PIECE = 1 << 20
_ANSWERS = {
    "503": (503, "SlowDown"),
    "expired": (400, "ExpiredToken"),
    "denied": (403, "AccessDenied"),
    "ignore condition": (200, ""),
}


def minio_program():
    return shutil.which("minio", path=f"{Path(__file__).parent.parent / '.tools/minio/bin'}:{os.environ['PATH']}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def client_settings(port):
    """Everything is given, so that no library goes looking for a metadata service."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class Minio:
    """It has one bucket, called `bucket`."""

    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        (self.folder / "data/bucket").mkdir(parents=True)
        self.start()

    def start(self):
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self.folder)}
        settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        command = [minio_program(), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", self.folder / "data"]
        self.process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        for _ in range(600):
            with (
                contextlib.suppress(OSError),
                contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection,
            ):
                connection.request("GET", "/minio/health/cluster")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.05)
        self.stop()
        raise TimeoutError("MinIO did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` may answer "reset", "stall", "lose reply", "empty", or a key of `_ANSWERS`."""

    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.fault, self.uploaded = upstream, lambda method, path: None, 0
        self.downloaded, self.bytes_per_second, self._line = 0, None, threading.Lock()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def take_the_line(self, nbytes):
        """All requests share one line, if its speed is set."""
        if self.bytes_per_second:
            with self._line:
                time.sleep(nbytes / self.bytes_per_second)

    def stop(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        body = b"".join(self.paced(self.rfile.read, int(self.headers.get("Content-Length", 0))))
        fault = self.server.fault(self.command, self.path)
        self.server.uploaded += len(body)
        if fault == "stall":
            self.server.closing.wait(60)
        if fault in _ANSWERS:
            status, code = _ANSWERS[fault]
            text = f"<Error><Code>{code}</Code><Token>{SECRET}</Token></Error>".encode()
            self.answer(status, [("Content-Length", len(text)), ("ETag", "1")], text)
        elif fault == "empty":
            self.answer(200, [("Content-Length", 0), ("ETag", "1"), ("Last-Modified", self.date_time_string())], b"")
        elif fault in (None, "lose reply"):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                content = response.read()
            self.server.downloaded += len(content)
            if fault is None:
                self.answer(response.status, [h for h in response.getheaders() if h[0] != "Transfer-Encoding"], content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.writelines(self.paced(io.BytesIO(body).read, len(body)))

    def paced(self, read, nbytes):
        for start in range(0, nbytes, _PIECE):
            piece = read(min(_PIECE, nbytes - start))
            self.server.take_the_line(len(piece))
            yield piece
