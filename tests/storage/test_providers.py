"""The settings that Google's and Azure's clients take from the environment."""

import http.server
import json
import threading

import pytest
from support.servers import azure_settings, use_settings

from tensorkeep.storage.locations import open_storage
from tensorkeep.storage.providers import RefusedError

ALLOW_HTTP = {"gs": "GOOGLE_ALLOW_HTTP", "az": "AZURE_ALLOW_HTTP"}


class SameFileEverywhere(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        for name, value in {"Content-Length": 4, "ETag": "1", "Last-Modified": self.date_time_string()}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"data")


@pytest.fixture
def plain_http(monkeypatch):
    """Both clients get an endpoint on loopback and a key, so neither goes looking for a metadata service."""
    with http.server.HTTPServer(("127.0.0.1", 0), SameFileEverywhere) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        account = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
        account |= {"gcs_base_url": f"http://127.0.0.1:{server.server_port}", "disable_oauth": True}
        google = {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account), "GOOGLE_SKIP_SIGNATURE": "true"}
        use_settings(monkeypatch, azure_settings(server.server_port) | google)
        monkeypatch.delenv("AZURE_ALLOW_HTTP")
        yield
        server.shutdown()


@pytest.mark.parametrize("scheme", ALLOW_HTTP)
def test_plain_http_is_used_where_it_is_allowed(plain_http, monkeypatch, scheme):
    monkeypatch.setenv(ALLOW_HTTP[scheme], "true")
    assert open_storage(f"{scheme}://bucket", patience=5).read("file") == b"data"


@pytest.mark.parametrize("scheme", ALLOW_HTTP)
def test_plain_http_is_otherwise_refused_at_once(plain_http, scheme):
    with pytest.raises(RefusedError, match=ALLOW_HTTP[scheme]):
        open_storage(f"{scheme}://bucket", patience=5).read("file")
