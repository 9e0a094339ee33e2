"""Times HTTP against a batch in Python, with the client on the same cores, and `scan` from a cold start."""

import statistics
import sys
from contextlib import redirect_stdout

from benchmarks.client import make_requests, send, server_port
from benchmarks.models import image_files, package_model
from benchmarks.timing import time_command, time_in_turns
from threatscope import Detector
from threatscope.datasets.dataset import Dataset

TARGET = 0.85  # HTTP's speed, as a share of a batch's.
MOST_COLD_SECONDS = 2
ROUNDS = 7


def run():
    """Return the images a second of both ways, the latency of one request, and the command's seconds."""
    with redirect_stdout(sys.stderr):
        project = package_model("yolov8")
    split = Dataset.load(project.derived("xray", "split"))
    bundle = project.model("yolov8").bundle
    files = 3 * image_files(project, "xray", split.in_split("test"))
    detector = Detector.load(bundle)
    requests = make_requests(files)
    with server_port(project.root, bundle) as port:
        tasks = {"batch": lambda: detector.scan(files), "http": lambda: send(port, requests)}
        time_in_turns(tasks, 2)  # To warm both up.
        seconds = time_in_turns(tasks, ROUNDS)
        latency = time_in_turns({"one": lambda: send(port, requests[:100], 1)}, 3)["one"] / 100
    cold = statistics.median(time_command(project.root, "threatscope", "scan", bundle, files[0])[0] for _ in range(5))
    whole, _ = time_command(project.root, "threatscope", "scan", bundle, project.raw("xray"))
    ratio = round(seconds["batch"] / seconds["http"], 2)
    return {
        "ratio": ratio,
        "target": TARGET,
        "met": ratio >= TARGET and cold < MOST_COLD_SECONDS,
        "images_a_second": {way: round(len(files) / taken, 1) for way, taken in seconds.items()},
        "http_latency_ms": round(1000 * latency, 1),
        "command_seconds": {"1 image": cold, f"{len(split.images)} images": whole},
    }
