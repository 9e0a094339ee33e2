import socket
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache

import httpx
import pytest
import uvicorn

from threatscope import Detector
from threatscope.serving.http.app import create_app
from threatscope.serving.http.limits import Limits
from threatscope.serving.http.service import Service
from threatscope.serving.model_reloading import ModelReloader


@pytest.fixture(scope="session")
def shared_reloader():
    """Services share a model, which saves compiling it for each."""
    return cache(ModelReloader)


@pytest.fixture
def serve(trained, shared_reloader, monkeypatch):
    """Starts a real server in this process, and gives its service and a client."""
    monkeypatch.setattr("threatscope.serving.http.service.ModelReloader", shared_reloader)
    bundle = str(trained.model("gema").bundle)

    @contextmanager
    def running(shadow=False, token=None, log=None, views=None):
        limits = Limits(queue=3, upload_mib=8, memory_mib=2048)
        service = Service(bundle, bundle if shadow else None, limits, views)
        service.served.is_warm = True
        server = uvicorn.Server(uvicorn.Config(create_app(service, token, log=log), log_level="critical", ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread.start()
            try:
                with httpx.Client(base_url=url, timeout=120, verify=False) as client:
                    yield service, client
            finally:
                server.should_exit = server.force_exit = True
                thread.join()

    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(running(**options))


@pytest.fixture
def referring(monkeypatch):
    """Every image that can be read is referred, with two reasons, an opaque region and no detection."""
    scan_named = Detector.scan_named

    def referred(detector, *arguments):
        doubts = {"reasons": ["opaque", "unfamiliar"], "opaque_boxes_xyxy": [[10.0, 20.0, 60.0, 70.0]]}
        results = scan_named(detector, *arguments)
        return [
            result if result.error else replace(result, decision="review", detections=[], **doubts)
            for result in results
        ]

    monkeypatch.setattr(Detector, "scan_named", referred)
