"""HTTP against a batch in Python, with the client on the same cores; and the command, from a cold start."""

import re
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

from benchmarks.models import files_of, packaged
from benchmarks.timing import interleaved, timed
from threatscope import Detector
from threatscope.data.dataset import Dataset
from threatscope.project.pipeline import stage_environment

TARGET, MOST_COLD_SECONDS = 0.85, 2
CONNECTIONS, ROUNDS = 8, 7


def run():
    with redirect_stdout(sys.stderr):
        project = packaged("yolov8")
    split, bundle = Dataset.load(project.derived("xray", "split")), project.model("yolov8").bundle
    files, detector = files_of(project, "xray", split.part("test")), Detector.load(bundle)
    head = "POST /scan HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n"
    requests = [head.format(file.stat().st_size).encode() + file.read_bytes() for file in files]
    command = ["threatscope", "serve", bundle, "--port", "0"]
    with subprocess.Popen(command, env=stage_environment(), stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stderr.readline().rpartition(":")[2])
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                shares = [requests[start::CONNECTIONS] for start in range(CONNECTIONS)]
                works = {
                    "batch": lambda: detector.scan(files),
                    "http": lambda: list(pool.map(lambda share: _send(port, share), shares)),
                }
                interleaved(works, 3)
                seconds = interleaved(works, ROUNDS)
            latency = statistics.median(_send(port, requests[:100]))
        finally:
            server.terminate()
    cold = statistics.median(timed(project.root, "threatscope", "scan", bundle, files[0])[0] for _ in range(5))
    whole = project.raw("xray")
    bulk = dict(zip(("seconds", "gb"), timed(project.root, "threatscope", "scan", bundle, whole), strict=True))
    ratio = round(seconds["batch"] / seconds["http"], 2)
    return {
        "ratio": ratio,
        "target": TARGET,
        "met": ratio >= TARGET and cold < MOST_COLD_SECONDS,
        "images_a_second": {way: round(len(files) / own, 1) for way, own in seconds.items()},
        "http_latency_ms": round(1000 * latency, 1),
        "command": {"one_image_seconds": cold, f"{len(split.images)}_images": bulk},
    }


def _send(port, requests):
    """One after another, on one connection. A client library would take cores from the server."""
    times = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        for request in requests:
            started = time.perf_counter()
            connection.sendall(request)
            answer = connection.recv(1 << 16)
            assert answer.startswith(b"HTTP/1.1 200"), answer
            length = answer.index(b"\r\n\r\n") + 4 + int(re.search(rb"content-length: (\d+)", answer)[1])
            while len(answer) < length:
                answer += connection.recv(1 << 16)
            times.append(time.perf_counter() - started)
    return times
