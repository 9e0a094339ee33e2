"""HTTP against a batch in Python, with the client on the same cores; and the command, from a cold start."""

import statistics
import sys
from contextlib import redirect_stdout

from benchmarks.client import requests_for, send, serving
from benchmarks.models import files_of, packaged
from benchmarks.timing import interleaved, timed
from threatscope import Detector
from threatscope.datasets.dataset import Dataset

TARGET, MOST_COLD_SECONDS = 0.85, 2
ROUNDS = 7


def run():
    with redirect_stdout(sys.stderr):
        project = packaged("yolov8")
    split, bundle = Dataset.load(project.derived("xray", "split")), project.model("yolov8").bundle
    files, detector = 3 * files_of(project, "xray", split.in_split("test")), Detector.load(bundle)
    requests = requests_for(files)
    with serving(project.root, bundle) as port:
        works = {"batch": lambda: detector.scan(files), "http": lambda: send(port, requests)}
        interleaved(works, 2)
        seconds = interleaved(works, ROUNDS)
        latency = interleaved({"one": lambda: send(port, requests[:100], 1)}, 3)["one"] / 100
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
