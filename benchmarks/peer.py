"""Ultralytics as a user would serve it: its OpenVINO export on a CPU, and PyTorch in half precision on a GPU.

Each route has all cores, and the least rectangle that holds the images.
"""

import logging

import cv2
import numpy as np
import safetensors.torch
import torch

from threatscope.core.detections import MAX_DETECTIONS, SCORE_FLOOR, Detections
from threatscope.core.wiener import wiener
from threatscope.models.build import build_model
from threatscope.runtime.bundle import WEIGHTS
from threatscope.runtime.nms import NMS_IOU

BATCH = 8
STRIDE = 32
CALIBRATION_IMAGES = 128
# Each route's bits and batch size.
ROUTES = {"int8, batch 8": (8, BATCH), "int8, batch 1": (8, 1), "float, batch 1": (None, 1)}
GPU_ROUTES = {"half, batch 32": (16, 32), "half, batch 1": (16, 1)}


def make_peers(detector, files, training_files, scratch):
    """Return each of this machine's routes by name, with the detector's weights, and shaped for `files`."""
    routes = GPU_ROUTES if torch.cuda.is_available() else ROUTES
    calibration = training_files[:: max(1, len(training_files) // CALIBRATION_IMAGES)][:CALIBRATION_IMAGES]
    return {
        route: Peer(detector, files, calibration, scratch / str(place), *settings)
        for place, (route, settings) in enumerate(routes.items())
    }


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
