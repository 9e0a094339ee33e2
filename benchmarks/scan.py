"""Times our default scan against Ultralytics' fastest, with the same weights, from files to final boxes.

The peer is Ultralytics' OpenVINO export, in INT8 and in floating point, in batches of 8 and of 1, on all cores, at the
least rectangle that holds the images. On a GPU it is PyTorch in half precision, in batches of 32 and of 1. Both sides
use the bundle's review threshold when timed, and 0.001 when scored.
"""

import logging
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import cv2
import numpy as np
import safetensors.torch
import torch

from benchmarks.models import MODELS, image_files, package_model, trim_to_whole_batches
from benchmarks.timing import time_in_turns
from threatscope import Detector
from threatscope.core.detections import MAX_DETECTIONS, SCORE_FLOOR, Detections
from threatscope.core.wiener import wiener
from threatscope.datasets.dataset import Dataset
from threatscope.evaluation.average_precision import match_coco
from threatscope.evaluation.predictions import predictions_table
from threatscope.models.build import build_model
from threatscope.runtime.bundle import WEIGHTS
from threatscope.runtime.nms import NMS_IOU

TARGET = 2  # Times as fast as Ultralytics.
MOST_LOSS = 0.005  # Of mAP50, against Ultralytics.
BATCH = 8
ROUNDS = 5
STRIDE = 32
CALIBRATION_IMAGES = 128
LATENCY_IMAGES = 40
# Each route's bits and batch size.
ROUTES = {"int8, batch 8": (8, BATCH), "int8, batch 1": (8, 1), "float, batch 1": (None, 1)}
GPU_ROUTES = {"half, batch 32": (16, 32), "half, batch 1": (16, 1)}


def run(everything=False):
    """Return the figures of YOLOv8n, or of every model. The target applies to YOLOv8n."""
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        rows = {name: compare(name) for name in (MODELS if everything else ["yolov8"])}
    xray = rows["yolov8"]
    met = xray["ratio"] >= TARGET and xray["map50"]["ours"] >= xray["map50"]["ultralytics"] - MOST_LOSS
    return {"ratio": xray["ratio"], "target": TARGET, "met": met, "models": rows}


def compare(name):
    """Return the speed, the latency and the mAP50 of both sides, for the model `name` on its test split."""
    project = package_model(name)
    dataset = MODELS[name]["dataset"]
    split = Dataset.load(project.derived(dataset, "split"))
    detector = Detector.load(project.model(name).bundle)
    test = trim_to_whole_batches(split.in_split("test"), BATCH)
    files = image_files(project, dataset, test)
    threshold = min(detector.bundle.operating_points["review"].thresholds.values())
    routes = GPU_ROUTES if torch.cuda.is_available() else ROUTES
    with tempfile.TemporaryDirectory() as scratch:
        training = image_files(project, dataset, split.in_split("train"))
        calibration = training[:: max(1, len(training) // CALIBRATION_IMAGES)][:CALIBRATION_IMAGES]
        peers = {
            route: Peer(detector, files, calibration, Path(scratch) / str(place), *settings)
            for place, (route, settings) in enumerate(routes.items())
        }
        tasks = {route: lambda peer=peer: peer.detect(files, threshold) for route, peer in peers.items()}
        tasks["ours"] = lambda: detector.scan(files)
        first = time_in_turns(tasks, 1)
        seconds = time_in_turns(tasks, ROUNDS)
        fastest = min(peers, key=seconds.get)

        def map50(detections):
            table = predictions_table(test.images["name"], detections, detector.manifest.classes)
            return round(match_coco(test, table).mean_ap()[0], 4)

        def peer_latency(peer):
            return _milliseconds(lambda file: peer.detect([file], threshold), files)

        return {
            "ratio": round(seconds[fastest] / seconds["ours"], 2),
            "variant": str(detector.manifest.variant),
            "fastest_peer": fastest,
            "images": len(files),
            "images_a_second": {route: round(len(files) / taken, 1) for route, taken in seconds.items()},
            "first_pass_images_a_second": {route: round(len(files) / first[route], 1) for route in (fastest, "ours")},
            "map50": {"ours": map50(detector.predict(files)), "ultralytics": map50(peers[fastest].detect(files))},
            "latency_ms": {
                "ours": _milliseconds(detector.scan, files),
                "ultralytics": min(peer_latency(peer) for peer in peers.values() if peer.batch == 1),
            },
        }


def _milliseconds(scan_file, files):
    """Return the median milliseconds of `scan_file` on one file, after a pass to warm it up."""
    times = []
    for file in files[:LATENCY_IMAGES] * 2:
        started = time.perf_counter()
        scan_file(file)
        times.append(1000 * (time.perf_counter() - started))
    return round(statistics.median(times[LATENCY_IMAGES:]), 1)


class Peer:
    """One of Ultralytics' routes, with a detector's weights. `quantize` is 8 or 16 bits, or None for 32."""

    def __init__(self, detector, files, calibration, folder, quantize, batch):
        from ultralytics import YOLO

        manifest = detector.manifest
        self.batch = batch
        self.wiener = manifest.preprocessing.wiener
        self.folder = folder
        shapes = [detector.prepare(file).rgb.shape[:2] for file in files]
        self.size = (np.ceil(np.max(shapes, 0) / STRIDE).astype(int) * STRIDE).tolist()
        (folder / "images").mkdir(parents=True)
        for place, file in enumerate(calibration):
            cv2.imwrite(str(folder / "images" / f"{place}.bmp"), detector.prepare(file).rgb[..., ::-1])
        (folder / "data.yaml").write_text(f"train: images\nval: images\nnc: {len(manifest.classes)}\n")

        model = build_model(manifest.network, len(manifest.classes))
        model.load_state_dict(safetensors.torch.load(detector.bundle.files[WEIGHTS]))
        # Ultralytics expects these three of a model that it has loaded itself.
        model.pt_path = str(folder / "model.pt")
        model.task = "detect"
        model.args = {"data": ""}
        self.precision = {"quantize": quantize} if torch.cuda.is_available() else {}
        if self.precision:
            torch.save({"model": model}, model.pt_path)
        self.model = YOLO(model.pt_path if self.precision else self._export(model, quantize), task="detect")

    def _export(self, model, quantize):
        """Export the model to OpenVINO with Ultralytics' exporter, and return the export's path."""
        import nncf
        from ultralytics.engine.exporter import Exporter

        nncf.set_log_level(logging.ERROR)
        settings = {"format": "openvino", "imgsz": self.size, "batch": self.batch, "device": "cpu"}
        if quantize:
            settings |= {"quantize": quantize, "data": str(self.folder / "data.yaml")}
        return Exporter(overrides=settings)(model=model)

    def detect(self, files, threshold=SCORE_FLOOR):
        """Return the `Detections` of each file, in order."""
        if self.wiener:  # Ultralytics has no such filter, so it borrows ours.
            batches = (files[start : start + self.batch] for start in range(0, len(files), self.batch))
            sources = ([self._read_and_filter(file) for file in batch] for batch in batches)
        elif len(files) > 1:  # Its streaming loader reads a list from a file, and sorts it.
            (self.folder / "files.txt").write_text("\n".join(map(str, files)))
            sources = [str(self.folder / "files.txt")]
        else:
            sources = files
        settings = {
            "conf": threshold,
            "iou": NMS_IOU,
            "max_det": MAX_DETECTIONS,
            "imgsz": self.size,
            "batch": self.batch,
        }
        rows = [
            (result.path, result.boxes.data.float().cpu().numpy())
            for source in sources
            for result in self.model.predict(source, stream=True, verbose=False, **settings, **self.precision)
        ]
        ordered = [boxes for _, boxes in rows] if self.wiener else map(dict(rows).get, map(str, files))
        return [Detections(boxes[:, :4], boxes[:, 4], boxes[:, 5].astype(int)) for boxes in ordered]

    def _read_and_filter(self, file):
        return cv2.cvtColor(wiener(cv2.imread(str(file), cv2.IMREAD_GRAYSCALE), self.wiener), cv2.COLOR_GRAY2BGR)
