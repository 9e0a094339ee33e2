"""HTTP against a batch in Python, with the client on the same cores; and the command, from a cold start."""

import re
import selectors
import socket
import statistics
import subprocess
import sys
from contextlib import redirect_stdout

from benchmarks.models import files_of, packaged
from benchmarks.timing import interleaved, timed
from threatscope import Detector
from threatscope.data.dataset import Dataset
from threatscope.project.pipeline import stage_environment

TARGET, MOST_COLD_SECONDS = 0.85, 2
CONNECTIONS, ROUNDS = 60, 7


def run():
    with redirect_stdout(sys.stderr):
        project = packaged("yolov8")
    split, bundle = Dataset.load(project.derived("xray", "split")), project.model("yolov8").bundle
    files, detector = 3 * files_of(project, "xray", split.part("test")), Detector.load(bundle)
    head = "POST /scan HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n"
    requests = [head.format(file.stat().st_size).encode() + file.read_bytes() for file in files]
    command = ["threatscope", "serve", bundle, "--port", "0"]
    with subprocess.Popen(command, env=stage_environment(), stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stderr.readline().rpartition(":")[2])
            works = {"batch": lambda: detector.scan(files), "http": lambda: _send(port, requests, CONNECTIONS)}
            interleaved(works, 2)
            seconds = interleaved(works, ROUNDS)
            latency = interleaved({"one": lambda: _send(port, requests[:100], 1)}, 3)["one"] / 100
        finally:
            server.terminate()
    cold = statistics.median(timed(project.root, "threatscope", "scan", bundle, files[0])[0] for _ in range(5))
    whole, _ = timed(project.root, "threatscope", "scan", bundle, project.raw("xray"))
    ratio = round(seconds["batch"] / seconds["http"], 2)
    return {
        "ratio": ratio,
        "target": TARGET,
        "met": ratio >= TARGET and cold < MOST_COLD_SECONDS,
        "images_a_second": {way: round(len(files) / own, 1) for way, own in seconds.items()},
        "http_latency_ms": round(1000 * latency, 1),
        "command_seconds": {"1 image": cold, f"{len(split.images)} images": whole},
    }


def _send(port, requests, connections):
    """Each connection sends its next when it has its answer. A client library would take cores from the server."""
    waiting = list(requests)
    with selectors.DefaultSelector() as selector:
        for _ in range(connections):
            (connection := socket.create_connection(("127.0.0.1", port))).sendall(waiting.pop())
            selector.register(connection, selectors.EVENT_READ, bytearray())
        while selector.get_map():
            for (connection, _, _, answer), _ in selector.select():
                answer += connection.recv(1 << 16)
                assert answer.startswith(b"HTTP/1.1 200"), answer
                head, _, body = answer.partition(b"\r\n\r\n")
                if not body or len(body) < int(re.search(rb"content-length: (\d+)", head)[1]):
                    continue
                answer.clear()
                if waiting:
                    connection.sendall(waiting.pop())
                else:
                    selector.unregister(connection).fileobj.close()
