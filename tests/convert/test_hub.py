"""The real huggingface_hub against a Hub on loopback that has bad moments."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from ferry_convert import hub
from ferry_core import events
from ferry_core.errors import JobFailed, UserError

pytestmark = pytest.mark.servers
DROP = 0


@pytest.fixture
def answers(monkeypatch, workdir, waits):
    """The statuses with which the next requests are answered. After them the Hub works."""
    statuses = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if (status := statuses.pop(0) if statuses else 200) != DROP:
                self.send_response(status)
                for header in {"X-Repo-Commit": "0" * 40, "ETag": '"1"', "Content-Length": "2"}.items():
                    self.send_header(*header)
                self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"{}")

        def log_message(self, *details):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(workdir))
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the library has short retries of its own
        yield statuses
        server.shutdown()


@pytest.mark.parametrize("status", [503, 429, DROP])
def test_a_transient_fault_is_outlasted_and_is_never_bad_input(answers, waits, status):
    heard = []
    answers += [status] * 7
    assert hub.fetch_config("someone/tiny", heard.append).read_text() == "{}"
    assert "trying again" in heard[0].text
    answers += [status] * 1000
    with pytest.raises(JobFailed, match=r"could not download config\.json of someone/other"):
        hub.fetch_config("someone/other", events.ignore)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_bad_input_at_once(answers, waits, status):
    answers += [status] * 20
    with pytest.raises(UserError, match="HF_TOKEN"):
        hub.fetch_config("someone/tiny", events.ignore)
    assert not waits
