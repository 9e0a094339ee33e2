"""How long a flow waits for MLflow, measured by the requests that reach a server that is down."""

import http.server
import threading
from contextlib import nullcontext
from http import HTTPStatus
from types import SimpleNamespace

import pytest

from threatscope import ThreatscopeError
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import RETRIES_VARIABLE, Tracking
from threatscope.flows import pipeline as pipeline_module
from threatscope.flows import working_copy
from threatscope.release.registry.store import Store


@pytest.fixture
def count_attempts(tmp_path, monkeypatch):
    """Asks an MLflow server that only answers 503, with no pauses, and returns how many requests it got."""
    monkeypatch.delenv(RETRIES_VARIABLE, raising=False)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    requests = []

    class Unavailable(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)

    def count(*_):
        requests.clear()
        store = Store(ProjectPaths(tmp_path), Tracking(), f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(ThreatscopeError, match="that the server is up"), store.translate_errors():
            store.identity()
        return sum("experiments" in path for path in requests)

    with http.server.HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield count
        server.shutdown()


def test_a_flows_own_calls_outlast_an_outage_but_a_stages_summary_does_not_wait(count_attempts, monkeypatch):
    runner = SimpleNamespace(reproduce=count_attempts)
    monkeypatch.setattr(pipeline_module, "open_working_copy", lambda _: nullcontext(runner))
    with working_copy() as pipeline:
        assert count_attempts() == 1 + 7
        assert pipeline.reproduce() == 1 + 3
        assert count_attempts() == 1 + 7
    assert count_attempts() == 1 + 3
