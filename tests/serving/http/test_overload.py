"""Heavy input, against a real server in this process. Work is held at gates, so that nothing depends on a clock."""

import json
import socket
import threading
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from threatscope import Detector
from threatscope.serving.http import queues, uploads
from threatscope.serving.http.limits import MIB
from threatscope.serving.http.memory_estimates import Header, estimate_cost

from builders import encoded, picture
from projects import wait_for

ORDINARY = encoded(picture(0))
LARGE = encoded(Image.new("L", (2200, 2200), 200))
LONG = encoded(picture(1, (6000, 60)))  # Few pixels, but many tiles.
QUEUE = 3  # As `serve` sets it.


@pytest.fixture
def gate(monkeypatch):
    """Holds the images in `held` just before they are decoded, until it is opened. `entered` lists them."""
    gate = SimpleNamespace(held=[LARGE], entered=[], opened=threading.Event())
    scale = Detector._scale

    def held_scale(detector, image):
        if isinstance(image, bytes) and image in gate.held:
            gate.entered.append(image)
            assert gate.opened.wait(120)
        return scale(detector, image)

    monkeypatch.setattr(Detector, "_scale", held_scale)
    yield gate
    gate.opened.set()


def send(client, content, path="/scan", announced=None):
    """Does not wait for the answer. The upload stalls if more is `announced` than is sent."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), 120)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {announced or len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def status_of(connection):
    with connection:
        return int(connection.recv(12, socket.MSG_WAITALL)[-3:])


def cost(service, content):
    return estimate_cost(Header.read(content), service.served.current.detector.manifest)


def wait_until_idle(service):
    held = (service.ordinary_memory, service.large_memory)
    wait_for(lambda: not service.uploads.held_bytes and not any(memory.reserved_bytes for memory in held))


def count(service, name, **labels):
    return service.metrics.registry.get_sample_value(f"threatscope_{name}_total", labels)


def test_large_images_wait_for_memory_and_ordinary_ones_go_by(serve, gate):
    service, client = serve()
    needed = cost(service, LARGE).peak_bytes
    service.large_memory.capacity = 2 * needed - 1
    waiting = [send(client, LARGE) for _ in range(QUEUE)]
    wait_for(lambda: service.large.length == QUEUE and gate.entered)

    refused = client.post("/scan", content=LARGE)
    assert (refused.status_code, refused.headers["Retry-After"], refused.json()["decision"]) == (429, "1", "error")
    assert client.post("/scan", content=ORDINARY).status_code == 200
    assert client.get("/ready").status_code == 200
    assert (len(gate.entered), service.large_memory.reserved_bytes) == (1, needed)

    gate.opened.set()
    assert [status_of(connection) for connection in waiting] == [200] * QUEUE
    wait_until_idle(service)


def test_waiting_large_images_cannot_take_all_the_room_for_uploads(serve, gate):
    service, client = serve()
    service.large.capacity_bytes = 2 * len(LARGE) - 1
    with send(client, LARGE):
        wait_for(lambda: gate.entered)
        assert client.post("/scan", content=LARGE).status_code == 429


def test_a_large_file_never_enters_the_ordinary_queue(serve, monkeypatch):
    monkeypatch.setattr("threatscope.serving.http.service.ORDINARY_FILE_BYTES", len(ORDINARY) - 1)
    service, client = serve()
    service.ordinary.places = 0
    assert client.post("/scan", content=ORDINARY).status_code == 200
    service.large_memory.capacity = 1
    assert client.post("/scan", content=ORDINARY).status_code == 413


def test_an_explanation_reserves_its_memory_too(serve, gate):
    service, client = serve()
    needed = cost(service, LARGE).explaining_bytes
    service.large_memory.capacity = needed
    explanation = send(client, LARGE, "/explain")
    wait_for(lambda: gate.entered)
    scan = send(client, LARGE)
    wait_for(lambda: service.large.length == 1)
    assert client.post("/scan", content=ORDINARY).status_code == 200
    assert (len(gate.entered), service.large_memory.reserved_bytes) == (1, needed)
    gate.opened.set()
    assert (status_of(explanation), status_of(scan)) == (200, 200)


@pytest.mark.parametrize("path", ["/scan", "/explain"])
def test_an_image_that_can_never_fit_is_refused_undecoded(serve, gate, path):
    service, client = serve()
    service.large_memory.capacity = cost(service, LARGE).peak_bytes - 1
    answer = client.post(path, content=LARGE)
    assert (answer.status_code, answer.json()["decision"], gate.entered) == (413, "error", [])
    assert "2200x2200" in answer.json()["error"]
    assert "--memory-mib" in answer.json()["error"]


def test_the_shadow_skips_what_there_is_no_memory_for(serve):
    service, client = serve(shadow=True)
    labels = {"shadow": service.served.current.detector.version}
    labels["served"] = client.post("/scan", content=ORDINARY).json()["decision"]
    wait_for(lambda: count(service, "shadow_decisions", **labels, decision=labels["served"]) == 1)
    wait_until_idle(service)
    service.large_memory.capacity = cost(service, ORDINARY).peak_bytes - 1
    assert client.post("/scan", content=ORDINARY).status_code == 200
    assert count(service, "shadow_decisions", **labels, decision="skipped") == 1


@pytest.mark.parametrize(("path", "clients"), [("/scan", QUEUE), ("/explain", 2)])
def test_images_whose_clients_have_gone_are_not_decoded(serve, gate, path, clients):
    service, client = serve()
    service.large_memory.capacity = cost(service, LARGE).explaining_bytes
    connections = [send(client, LARGE, path) for _ in range(clients)]
    wait_for(lambda: service.large.length + service.explanations.length == clients and gate.entered)
    for connection in connections:
        connection.close()
    wait_for(lambda: count(service, "refused", status="499") == clients)
    assert service.uploads.held_bytes == 0
    assert service.large_memory.reserved_bytes > 0  # The one that is being decoded still takes its memory.

    gate.opened.set()
    assert client.post(path, content=LARGE).status_code == 200
    assert len(gate.entered) == 2
    wait_until_idle(service)


def test_a_full_queue_is_not_ready_and_drops_the_image_of_a_client_that_leaves(serve, gate):
    service, client = serve()
    service.ordinary_memory.capacity = cost(service, ORDINARY).peak_bytes  # One at a time, however many cores.
    gate.held = [ORDINARY]
    staying = send(client, ORDINARY)
    wait_for(lambda: gate.entered)
    leaving = [send(client, ORDINARY) for _ in range(QUEUE - 1)]
    wait_for(lambda: service.ordinary.is_full)
    refused, ready = client.post("/scan", content=ORDINARY), client.get("/ready")
    assert (refused.status_code, refused.headers["Retry-After"], refused.json()["decision"]) == (429, "1", "error")
    assert (ready.status_code, ready.json()) == (503, {"ready": False, "why": "the queue is full"})

    for connection in leaving:
        connection.close()
    wait_for(lambda: count(service, "refused", status="499") == len(leaving))
    assert client.get("/ready").json() == {"ready": True}
    gate.opened.set()
    assert (status_of(staying), client.post("/scan", content=ORDINARY).status_code) == (200, 200)
    assert len(gate.entered) == 2


def test_it_is_not_ready_until_the_model_is_compiled(serve):
    service, client = serve()
    service.served.is_warm = False
    assert (client.get("/ready").status_code, client.get("/health").status_code) == (503, 200)


def test_a_tiled_image_is_decided_as_in_python_in_turns_that_stop_when_its_client_goes(serve, monkeypatch):
    service, client = serve()
    detector = service.served.current.detector
    tiles = len(detector.split_into_tiles(detector.prepare(LONG)))
    assert tiles > 2 * queues.TILES_PER_TURN
    (expected,) = detector.scan(LONG)
    answer = client.post("/scan", content=LONG).json()
    assert (answer["decision"], answer["score"]) == (expected.decision, pytest.approx(expected.score, abs=1e-4))
    assert len(answer["detections"]) == len(expected.detections)

    turns, runtime = [], type(detector.runner)
    run = runtime.__call__

    def run_once_the_client_has_gone(self, inputs, *options, **named):
        turns.append(len(inputs))
        wait_for(lambda: count(service, "refused", status="499"))
        return run(self, inputs, *options, **named)

    monkeypatch.setattr(runtime, "__call__", run_once_the_client_has_gone)
    with send(client, LONG):
        wait_for(lambda: turns)
    wait_until_idle(service)
    assert turns == [queues.TILES_PER_TURN]


def test_stalled_uploads_take_no_place_in_the_queue(serve):
    service, client = serve()
    with ExitStack() as stack:
        for path in ["/scan", "/explain"] * 35:
            stack.enter_context(send(client, b"some", path, announced=8 * MIB))
        wait_for(lambda: len(service.uploads.arriving) == 70)
        assert client.get("/ready").status_code == 200
        assert client.post("/scan", content=ORDINARY).status_code == 200
        assert client.post("/explain", content=ORDINARY).status_code == 200
    wait_until_idle(service)


def test_when_room_is_short_large_uploads_are_refused_first_and_stalled_ones_make_way(serve, monkeypatch):
    monkeypatch.setattr(uploads, "STALL_SECONDS", 1e6)
    service, client = serve()
    service.uploads.capacity = 7 * MIB
    oldest = send(client, bytes(2 * MIB), announced=8 * MIB)
    wait_for(lambda: service.uploads.held_bytes == 3 * MIB)
    large = ORDINARY + bytes(2 * MIB)
    assert client.post("/scan", content=large).status_code == 429
    assert client.post("/scan", content=ORDINARY).status_code == 200

    newer = send(client, b"some", announced=8 * MIB)
    wait_for(lambda: service.uploads.held_bytes == 4 * MIB + 4)
    assert client.get("/ready").json() == {"ready": False, "why": "there is no room for uploads"}
    monkeypatch.setattr(uploads, "STALL_SECONDS", 0)
    assert client.get("/ready").status_code == 200
    assert client.post("/scan", content=ORDINARY + bytes(MIB)).status_code != 429
    assert (status_of(oldest), len(service.uploads.arriving)) == (408, 1)
    newer.close()
    wait_until_idle(service)


def test_a_trickle_is_no_progress(serve):
    service, client = serve()
    with send(client, b"a", announced=MIB) as connection:
        wait_for(lambda: service.uploads.held_bytes == uploads.CONNECTION_BYTES + 1)
        (arrival,) = service.uploads.arriving.values()
        began = arrival.progress_time
        connection.sendall(bytes(99))
        wait_for(lambda: service.uploads.held_bytes == uploads.CONNECTION_BYTES + 100)
        assert arrival.progress_time == began
        connection.sendall(bytes(uploads.PROGRESS_BYTES))
        wait_for(lambda: arrival.progress_time > began)


def test_an_upload_that_takes_too_long_is_answered_and_disconnected(serve, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 0.01)
    _, client = serve()
    with send(client, b"some", announced=9) as connection, connection.makefile("rb") as answer:
        head, _, body = answer.read().partition(b"\r\n\r\n")
    assert (head.split()[1], json.loads(body)["decision"]) == (b"408", "error")


@pytest.mark.parametrize("steps", [{}, {"wiener": 5}, {"tile": 192}], ids=str)
def test_the_estimate_covers_what_comes_after_decoding(trained, shared_reloader, steps):
    """tracemalloc sees the arrays of NumPy and OpenCV. The decoder's own estimate is left out."""
    served = shared_reloader(str(trained.model("gema").bundle)).current.detector
    manifest = served.manifest.model_copy(
        update={"preprocessing": served.manifest.preprocessing.model_copy(update=steps)}
    )
    scanner = Detector(replace(served.bundle, manifest=manifest), served.runner)
    pixels = np.asarray(picture(2, (1200, 900)))
    scanner.scan(pixels[:192, :192])
    tracemalloc.start()
    try:
        scanner.scan_named([("bag", pixels.copy())], alone=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak <= estimate_cost(Header((1200, 900), 0, 0), manifest).peak_bytes + MIB <= 4 * peak
