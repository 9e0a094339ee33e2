"""Downloads of published weights, from a mirror on loopback."""

import http.server
import socket
import threading
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from threatscope.config.networks import Network
from threatscope.core.errors import ThreatscopeError
from threatscope.models.publications import find_publication
from threatscope.training import downloads
from threatscope.training.downloads import download_weights

FILE = "resnet18.a1_in1k/resolve/main/model.safetensors"
NETWORK = Network(backbone="resnet18.a1_in1k")
WEIGHTS = safetensors.torch.save({"weight": torch.ones(1000)})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "threatscope" / "weights"


@pytest.fixture
def mirror(monkeypatch):
    state = SimpleNamespace(status=200, body=WEIGHTS, length=len(WEIGHTS), requests=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            self.send_response(state.status)
            if state.length:
                self.send_header("Content-Length", str(state.length))
            self.end_headers()
            self.wfile.write(state.body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("THREATSCOPE_WEIGHTS_URL", state.url)
        yield state
        server.shutdown()


def test_weights_are_downloaded_once_whatever_a_kill_has_left(mirror, cache):
    (cache / FILE).parent.mkdir(parents=True)
    (cache / FILE).with_name(".partial.model.safetensors").write_bytes(WEIGHTS[:100])
    for _ in range(2):
        assert download_weights(FILE, NETWORK).read_bytes() == WEIGHTS
    assert mirror.requests == [f"/{FILE}"]


@pytest.mark.parametrize("file_name", [FILE, "yolov8n.pt"])
@pytest.mark.parametrize(
    "answer",
    [
        {"status": 404},
        {"body": WEIGHTS[:2000]},
        {"body": WEIGHTS[:2000], "length": None},
        {"body": b"<html>Please log in</html>", "length": None},
        {"body": b"", "length": None},
    ],
    ids=["missing", "broken off", "cut short", "a page", "empty"],
)
def test_a_bad_answer_is_not_kept_and_the_error_says_what_to_do(mirror, cache, answer, file_name):
    vars(mirror).update(answer)
    with pytest.raises(ThreatscopeError) as error:
        download_weights(file_name, NETWORK)
    for advice in (
        f"{mirror.url}/{file_name}",
        f"put it at {cache / file_name}",
        "from scratch, remove train.backbone",
    ):
        assert advice in str(error.value)
    assert [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock"] == []


def test_a_server_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(downloads, "ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("THREATSCOPE_WEIGHTS_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(ThreatscopeError, match=r"no answer in 0\.2 s"):
            download_weights(FILE, NETWORK)


def test_the_repository_and_the_licence_are_those_that_timm_names():
    def published(name):
        return find_publication(f"{name}/resolve/main/model.safetensors", Network(backbone=name))

    elsewhere = published("rdnet_base.nv_in1k")
    assert elsewhere.url == "https://huggingface.co/naver-ai/rdnet_base.nv_in1k/resolve/main/model.safetensors"
    assert published("convnextv2_atto.fcmae").licence.startswith("cc-by-nc-4.0")
    assert find_publication("yolov8n.pt", Network()).licence.startswith("AGPL-3.0")
    with pytest.raises(ThreatscopeError, match=r"Fetch https://github\.com/.*name the file in train\.weights"):
        published("gcvit_xtiny.in1k")
