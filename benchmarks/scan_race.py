"""One race in scanning: a bundle of ours against Ultralytics' fastest route, from files to final boxes.

When timed, each side looks only at the boxes that reach its review threshold. When scored, both go down to 0.001.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.models import image_files, trim_to_whole_batches
from benchmarks.peer import BATCH, make_peers
from benchmarks.timing import time_in_turns
from threatscope import Detector
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation.matches import Matches
from threatscope.evaluation.predictions import predictions_table
from threatscope.evaluation.result import EvaluationResult, MetricKey
from threatscope.evaluation.scoring import evaluate_model
from threatscope.packaging.calibration import calibrate

ROUNDS = 5
LATENCY_IMAGES = 40


def race(project, dataset, ours, theirs):
    """Return the speed, the latency and the accuracy of both sides on the test split of `dataset`.

    `ours` and `theirs` name models of `project`. Ultralytics gets the weights of the second.
    """
    split = Dataset.load(project.derived(dataset, "split"))
    test = trim_to_whole_batches(split.in_split("test"), BATCH)
    files = image_files(project, dataset, test)
    detector = Detector.load(project.model(ours).bundle)
    rival = Detector.load(project.model(theirs).bundle)
    threshold = min(rival.bundle.operating_points["review"].thresholds.values())
    shards = Shards(project.derived(dataset, "original"))
    # The cache starts empty, so our first pass compiles every shape.
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, XDG_CACHE_HOME=scratch):
        peers = make_peers(rival, files, image_files(project, dataset, split.in_split("train")), Path(scratch))
        tasks = {route: lambda peer=peer: peer.detect(files, threshold) for route, peer in peers.items()}
        tasks["ours"] = lambda: detector.scan(files)
        first = time_in_turns(tasks, 1)
        restarted = Detector.load(project.model(ours).bundle)
        first |= time_in_turns({"ours, with kept shapes": lambda: restarted.scan(files)}, 1)
        seconds = time_in_turns(tasks, ROUNDS)
        fastest = min(peers, key=seconds.get)

        def peer_latency(peer):
            return _milliseconds(lambda file: peer.detect([file], threshold), files)

        def detect_as_peer(part):
            detections = peers[fastest].detect(image_files(project, dataset, part))
            return predictions_table(part.images["name"], detections, rival.manifest.classes)

        validation = trim_to_whole_batches(split.in_split("val"), BATCH)
        peer_rule = calibrate(rival.bundle, Matches(validation, detect_as_peer(validation), None)).rule
        return {
            "ratio": round(seconds[fastest] / seconds["ours"], 2),
            "variant": str(detector.manifest.variant),
            "fastest_peer": fastest,
            "images": len(files),
            "images_a_second": {route: round(len(files) / taken, 1) for route, taken in seconds.items()},
            "first_pass_images_a_second": {route: round(len(files) / taken, 1) for route, taken in first.items()},
            "latency_ms": {
                "ours": _milliseconds(detector.scan, files),
                "ultralytics": min(peer_latency(peer) for peer in peers.values() if peer.batch == 1),
            },
            "ours": _accuracy(evaluate_model(detector, test, shards)),
            "their_weights_in_ours": _accuracy(evaluate_model(rival, test, shards)),
            "ultralytics": _accuracy(EvaluationResult(test, detect_as_peer(test), peer_rule)),
        }


def _accuracy(evaluation):
    """Return mAP50, and Pd at an alarm threshold that was chosen on validation data for the default budget."""
    false_boxes = evaluation.matches.count_false_boxes(evaluation.alarm)
    return {
        "map50": round(evaluation.observed[MetricKey("map50")], 4),
        "pd": round(float(evaluation.alarm.threats.mean()), 4),
        "false_boxes_per_image": round(false_boxes / len(evaluation.alarm.images), 3),
    }


def _milliseconds(scan_file, files):
    """Return the median milliseconds of `scan_file` on one file, after a pass to warm it up."""
    times = []
    for file in files[:LATENCY_IMAGES] * 2:
        started = time.perf_counter()
        scan_file(file)
        times.append(1000 * (time.perf_counter() - started))
    return round(statistics.median(times[LATENCY_IMAGES:]), 1)
