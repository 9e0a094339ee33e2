"""Measures how long an ordinary request takes while heavy ones arrive, and the server's peak memory.

The inputs are generated, and the server has its default limits. It is killed if its resident memory passes the cap.
The kernel's high-water mark is judged too, so no short peak is missed. For a cap that the kernel enforces, run this
in a container that has one.
"""

import re
import socket
import statistics
import struct
import sys
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path

import cv2
import httpx
import numpy as np

from benchmarks.client import server_process
from threatscope.datasets.sample.scenes import draw_bag
from threatscope.io.drawing import encode_image

MOST_SECONDS = 2  # For an ordinary request.
CAP_GB = 4
LONGEST_LOAD_SECONDS = 120
PAUSE_SECONDS = 0.05  # Between ordinary requests.


def run(bundle=None, seconds=5):
    """Serve `bundle`, apply each load for at least `seconds`, and return the latencies and the peak memory."""
    bundle = bundle.absolute() if bundle else _benchmark_bundle()
    ordinary = encode_image(cv2.resize(draw_bag(np.random.default_rng(0), 1)[0], (416, 416)), ".jpg")
    loads = _loads()
    results = {}
    with (
        server_process(Path.cwd(), bundle) as (server, port),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=LONGEST_LOAD_SECONDS, trust_env=False) as client,
    ):
        threading.Thread(target=_enforce_cap, args=(server,), daemon=True).start()
        _wait_until(lambda: client.get("/ready").is_success)
        try:
            for name, heavy_clients in loads.items():
                results[name] = _measure(client, ordinary, heavy_clients, seconds)
                _wait_until(lambda: "threatscope_pixel_bytes 0.0" in client.get("/metrics").text)
                results[name]["peak_gb_so_far"] = _peak_gb(server)
        except httpx.TransportError as error:
            return {"met": False, "error": f"The server hung, failed or passed the cap: {error!r}", "loads": results}
        peak_gb = _peak_gb(server)
    slowest = max(result["slowest_seconds"] for result in results.values())
    all_answered = all(set(result["statuses"]) == {200} for result in results.values())
    return {
        "met": all_answered and slowest <= MOST_SECONDS and peak_gb < CAP_GB,
        "slowest_seconds": slowest,
        "peak_gb": peak_gb,
        "target": {"seconds": MOST_SECONDS, "gb": CAP_GB},
        "loads": results,
    }


def _benchmark_bundle():
    from benchmarks.models import package_model

    with redirect_stdout(sys.stderr):
        return package_model("yolov8").model("yolov8").bundle


def _loads():
    """Return each load's clients. A client takes the port and an event that ends it, and returns how it ended."""
    huge = _flat_png(12_200, bits=16)  # 0.9 MB
    many_pixels = _flat_png(9_000, bits=8)
    most_pixels = _flat_png(12_200, bits=8)
    many_bytes = encode_image(np.random.default_rng(0).integers(0, 256, (4_000, 4_000, 3), np.uint8), ".bmp")  # 48 MB
    many_tiles = encode_image(np.tile(draw_bag(np.random.default_rng(0), 0)[0], (3, 150, 1)), ".jpg")
    threat = encode_image(cv2.resize(draw_bag(np.random.default_rng(0), 2)[0], (6_000, 6_000)), ".jpg")
    loads = {
        "4 small files of 149 megapixels": [_patient_client(huge)] * 4,
        "24 large images, whose clients hang up": [_impatient_client(many_pixels), _impatient_client(many_bytes)] * 12,
        "70 stalled uploads": [_stalled_client(many_bytes, 100)] * 50 + [_stalled_client(many_bytes, 30 << 20)] * 20,
        "8 large images and 2 explanations": [_patient_client(most_pixels)] * 2
        + [_patient_client(many_pixels), _patient_client(many_bytes), _patient_client(many_tiles)] * 2
        + [_patient_client(threat, "/explain")] * 2,
    }
    return {"none": [], **loads, "all at once": [client for clients in loads.values() for client in clients]}


def _measure(client, ordinary, heavy_clients, seconds):
    """Return the statuses and latencies of ordinary requests under one load.

    They are sent one by one, for `seconds` and until each heavy client that waits has its answer.
    """
    ended = threading.Event()
    latencies = []
    statuses = Counter()
    with ThreadPoolExecutor(len(heavy_clients) + 1) as pool:
        started = time.monotonic()
        futures = [pool.submit(heavy_client, client.base_url.port, ended) for heavy_client in heavy_clients]
        try:
            while not (ended.is_set() and all(future.done() for future in futures)):
                sent = time.monotonic()
                statuses[client.post("/scan", content=ordinary).status_code] += 1
                latencies.append(time.monotonic() - sent)
                time.sleep(PAUSE_SECONDS)
                if time.monotonic() - started > seconds:
                    ended.set()
        finally:
            ended.set()
    return {
        "statuses": statuses,
        "median_seconds": round(statistics.median(latencies), 3),
        "slowest_seconds": round(max(latencies), 3),
        "heavy_clients": Counter(future.result() for future in futures),
    }


def _patient_client(content, path="/scan"):
    """Return a client that sends `content` and waits for the answer."""

    def client(port, ended):
        with suppress(OSError), _send_request(port, path, content) as connection:
            return connection.recv(12).decode().removeprefix("HTTP/1.1 ")
        return "no answer"

    return client


def _impatient_client(content):
    """Return a client that sends `content` and hangs up half a second later."""

    def client(port, ended):
        with suppress(OSError), _send_request(port, "/scan", content):
            time.sleep(0.5)
        return "hung up"

    return client


def _stalled_client(content, after_bytes):
    """Return a client that sends the first `after_bytes` of `content`, and then nothing until the load ends."""

    def client(port, ended):
        with suppress(OSError), _send_request(port, "/scan", content, after_bytes):
            ended.wait()
        return "stalled"

    return client


def _send_request(port, path, content, most_bytes=None):
    """Return a connection on which a request has been sent, with at most `most_bytes` of its body."""
    connection = socket.create_connection(("127.0.0.1", port), LONGEST_LOAD_SECONDS)
    connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode())
    connection.sendall(memoryview(content)[:most_bytes])
    return connection


def _flat_png(side, bits):
    """Return a PNG of a grey square in RGB. It is written row by row, so this process never holds its pixels."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    row = b"\0" + b"\xc8" * (side * 3 * bits // 8)
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    data = b"".join(compressor.compress(row) for _ in range(side)) + compressor.flush()
    header = struct.pack(">IIBBBBB", side, side, bits, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def _peak_gb(server):
    """Return the most resident memory that the server has had, in GB of 10^9 bytes, or 0 once it has ended."""
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{server.pid}/status").read_text()):
            return round(int(match[1]) * 1024 / 1e9, 2)
    return 0


def _enforce_cap(server):
    while server.poll() is None:
        if _peak_gb(server) >= CAP_GB:
            server.kill()
        time.sleep(0.05)


def _wait_until(condition):
    deadline = time.monotonic() + LONGEST_LOAD_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"The server was not idle and ready within {LONGEST_LOAD_SECONDS} s.")
        time.sleep(0.1)
