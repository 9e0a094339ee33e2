"""Our default path against Ultralytics' fastest, with the same weights, from files to final boxes.

The peer is its OpenVINO export, in INT8 and in floating point, in batches of 8 and of 1, on all cores, at the least
rectangle that holds the images. On a GPU it is PyTorch in half precision, in batches of 32 and of 1. Both sides use
the bundle's review threshold when timed, and 0.001 when scored.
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

from benchmarks.models import MODELS, files_of, packaged, without_remainder
from benchmarks.timing import interleaved
from threatscope import Detector
from threatscope.core.detections import MAX_DETECTIONS, SCORE_FLOOR, Detections
from threatscope.core.wiener import wiener
from threatscope.datasets.dataset import Dataset
from threatscope.evaluation.average_precision import match_coco
from threatscope.evaluation.predictions import predictions_table
from threatscope.models.build import build_model
from threatscope.runtime.bundle import WEIGHTS
from threatscope.runtime.postprocessing import NMS_IOU

TARGET, MOST_LOSS = 2, 0.005
BATCH, ROUNDS, CALIBRATION, TIMED_ALONE = 8, 5, 128, 40
ROUTES = {"int8, batch 8": (8, BATCH), "int8, batch 1": (8, 1), "float, batch 1": (None, 1)}
GPU_ROUTES = {"half, batch 32": (16, 32), "half, batch 1": (16, 1)}


def run(everything=False):
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        rows = {name: compare(name) for name in (MODELS if everything else ["yolov8"])}
    xray = rows["yolov8"]
    met = xray["ratio"] >= TARGET and xray["map50"]["ours"] >= xray["map50"]["ultralytics"] - MOST_LOSS
    return {"ratio": xray["ratio"], "target": TARGET, "met": met, "models": rows}


def compare(name):
    project, dataset = packaged(name), MODELS[name]["dataset"]
    split, detector = Dataset.load(project.derived(dataset, "split")), Detector.load(project.model(name).bundle)
    test = without_remainder(split.in_split("test"), BATCH)
    files, threshold = (
        files_of(project, dataset, test),
        min(detector.bundle.operating_points["review"].thresholds.values()),
    )
    with tempfile.TemporaryDirectory() as scratch:
        training = files_of(project, dataset, split.in_split("train"))
        calibration = training[:: max(1, len(training) // CALIBRATION)][:CALIBRATION]
        peers = {
            route: Peer(detector, files, calibration, Path(scratch) / str(place), *settings)
            for place, (route, settings) in enumerate((GPU_ROUTES if torch.cuda.is_available() else ROUTES).items())
        }
        works = {route: lambda peer=peer: peer.find(files, threshold) for route, peer in peers.items()}
        works["ours"] = lambda: detector.scan(files)
        first = interleaved(works, 1)
        seconds = interleaved(works, ROUNDS)
        fastest = min(peers, key=seconds.get)

        def map50(found):
            table = predictions_table(test.images["name"], found, detector.manifest.classes)
            return round(match_coco(test, table).mean_ap()[0], 4)

        alone = [peer for peer in peers.values() if peer.batch == 1]
        return {
            "ratio": round(seconds[fastest] / seconds["ours"], 2),
            "variant": str(detector.manifest.variant),
            "fastest_peer": fastest,
            "images": len(files),
            "images_a_second": {route: round(len(files) / own, 1) for route, own in seconds.items()},
            "first_pass_images_a_second": {route: round(len(files) / first[route], 1) for route in (fastest, "ours")},
            "map50": {"ours": map50(detector.predict(files)), "ultralytics": map50(peers[fastest].find(files))},
            "latency_ms": {
                "ours": _milliseconds(detector.scan, files),
                "ultralytics": min(_milliseconds(lambda one, p=own: p.find([one], threshold), files) for own in alone),
            },
        }


def _milliseconds(work, files):
    times = []
    for file in files[:TIMED_ALONE] * 2:
        started = time.perf_counter()
        work(file)
        times.append(1000 * (time.perf_counter() - started))
    return round(statistics.median(times[TIMED_ALONE:]), 1)


class Peer:
    def __init__(self, detector, files, calibration, folder, quantize, batch):
        from ultralytics import YOLO

        manifest = detector.manifest
        self.batch, self.wiener, self.folder = batch, manifest.preprocessing.wiener, folder
        shapes = [detector.prepare(file).rgb.shape[:2] for file in files]
        self.size = (-(-np.max(shapes, 0) // 32) * 32).tolist()
        (folder / "images").mkdir(parents=True)
        for place, file in enumerate(calibration):
            cv2.imwrite(str(folder / "images" / f"{place}.bmp"), detector.prepare(file).rgb[..., ::-1])
        (folder / "data.yaml").write_text(f"train: images\nval: images\nnc: {len(manifest.classes)}\n")

        model = build_model(manifest.network, len(manifest.classes))
        model.load_state_dict(safetensors.torch.load(detector.bundle.files[WEIGHTS]))
        model.pt_path, model.task, model.args = str(folder / "model.pt"), "detect", {"data": ""}
        self.precision = {"quantize": quantize} if torch.cuda.is_available() else {}
        if self.precision:
            torch.save({"model": model}, model.pt_path)
        self.model = YOLO(model.pt_path if self.precision else self._exported(model, quantize), task="detect")

    def _exported(self, model, quantize):
        import nncf
        from ultralytics.engine.exporter import Exporter

        nncf.set_log_level(logging.ERROR)
        settings = {"format": "openvino", "imgsz": self.size, "batch": self.batch, "device": "cpu"}
        settings |= {"quantize": quantize, "data": str(self.folder / "data.yaml")} if quantize else {}
        return Exporter(overrides=settings)(model=model)

    def find(self, files, threshold=SCORE_FLOOR):
        if self.wiener:  # Ultralytics has no such filter, so it borrows ours.
            batches = (files[start : start + self.batch] for start in range(0, len(files), self.batch))
            sources = ([self._filtered(file) for file in batch] for batch in batches)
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
        ordered = [own for _, own in rows] if self.wiener else map(dict(rows).get, map(str, files))
        return [Detections(own[:, :4], own[:, 4], own[:, 5].astype(int)) for own in ordered]

    def _filtered(self, file):
        return cv2.cvtColor(wiener(cv2.imread(str(file), cv2.IMREAD_GRAYSCALE), self.wiener), cv2.COLOR_GRAY2BGR)
