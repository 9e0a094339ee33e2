"""Exports, and the document that says how to call them."""

import json

import cv2
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image
from scipy import ndimage

from threatscope import Detector
from threatscope.core.boxes import iou
from threatscope.core.files import read_json
from threatscope.runtime.backends import quantisation
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.variant import Variant


def boxes_of(result):
    return np.array([detection.box_xyxy for detection in result.detections]).reshape(-1, 4)


def test_a_variant_that_loses_is_refused_and_nothing_is_exported(trained, bundle, cli, monkeypatch, tmp_path):
    quantise = quantisation.quantise_to_int8

    def on_one_dark_image(graph, inputs, float_scopes):
        return quantise(graph, [inputs[0] // 16], [])

    monkeypatch.setattr(quantisation, "quantise_to_int8", on_one_dark_image)
    monkeypatch.chdir(trained.root)
    done = cli("export", bundle.folder, tmp_path / "out", "--format", "int8")
    assert (done.status, (tmp_path / "out").exists()) == (1, False)
    assert "int8 loses more than 0.5 points" in done.err


def reasons_as_documented(folder, rgb):
    """The section "Reasons" of DECISIONS.md for a small image, with none of our code."""
    limits, known = read_json(folder / "checks.json"), safetensors.numpy.load_file(folder / "checks.safetensors")
    assert round(np.sqrt(rgb[..., 0].size / 10_000)) == 1
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    if np.ptp(cv2.blur(grey, (5, 5))) <= 6:
        return ["blank"]
    highest, lowest, reasons = ndimage.maximum_filter(rgb.max(2), 3), ndimage.minimum_filter(rgb.max(2), 3), []
    for kind, level in {"black": 24, "dark": 48, "dark and featureless": 112, "dim and featureless": 160}.items():
        dense = ndimage.maximum_filter((highest <= level) & ((highest - lowest <= 4) | (level < 100)), 3)
        areas = np.bincount(ndimage.label(dense, np.ones((3, 3)))[0].ravel())[1:]
        if (np.sqrt(areas) > limits["dense_sides"][kind]).any():
            reasons = ["opaque"]
    rows = grey[:-1:2].astype(int)
    down, across = abs(rows - grey[1::2]), abs(np.diff(rows))
    low, high = np.quantile(grey, [0.005, 0.995], method="inverted_cdf").astype(int)
    qualities = {
        "brightness": 1 + high,
        "contrast": 1 + high - low,
        "sharpness": (0.05 + across.mean()) / (0.05 + abs(rows[:, 2:] - rows[:, :-2]).mean()),
        "lines": 1 + max(abs(np.diff(rgb.mean((1, 2)))).max(), abs(np.diff(rows.mean(0))).max()),
    }
    counts = [np.histogramdd(rgb.reshape(-1, 3), 6, [(0, 256)] * 3)[0].ravel(), np.histogram(grey, 16, (0, 256))[0]]
    counts += [np.histogram(steps, [0, 1, 2, 4, 8, 16, 32, 64, 256])[0] for steps in (down, across)]
    histograms = np.sqrt(np.concatenate([part / part.sum() for part in counts]))
    distances = np.linalg.norm(known["histograms"] - histograms, axis=1)
    nearest = np.argsort(distances)[:10]
    usual = all(low <= np.log(qualities[name]) <= high for name, (low, high) in limits["qualities"].items())
    if not usual or distances[nearest].mean() / known["spacings"][nearest].mean() > limits["outlier_score"]:
        reasons.append("unfamiliar")
    return reasons


def decided_as_documented(folder, path):
    """DECISIONS.md for an image of one tile, with none of our code."""
    about = read_json(folder / "bundle.json")
    size, variant, rgb = about["preprocessing"]["image_size"], about["variant"], np.asarray(Image.open(path))
    scale = size / max(rgb.shape[:2])
    rgb = cv2.resize(rgb, [round(side * scale) for side in rgb.shape[1::-1]], interpolation=cv2.INTER_AREA)
    whole = -(-np.array(rgb.shape[:2]) // 32) * 32
    corner, end = np.zeros(2, int), whole
    background = np.sort(rgb[[0, 0, -1, -1], [0, -1, 0, -1]].astype(int), 0)[2]
    if variant["crop_margin"] is not None and len(content := np.argwhere((abs(rgb - background) > 2).any(2))):
        corner = np.maximum(content.min(0) - variant["crop_margin"], 0) // 32 * 32
        end = -(-np.minimum(content.max(0) + 1 + variant["crop_margin"], rgb.shape[:2]) // 32) * 32
    shape = next(shape for shape in variant["shapes"] if (end - corner <= shape).all())
    top, left = np.maximum(np.minimum(corner, whole - shape), 0)
    part, network_input = rgb[top : top + shape[0], left : left + shape[1]], np.full((1, *shape, 3), 114, np.uint8)
    network_input[0, : part.shape[0], : part.shape[1]] = part
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    boxes, scores, classes = session.run(["boxes_xyxy", "scores", "classes"], {"rgb": network_input})
    boxes, kept = boxes.clip(0, part.shape[1::-1] * 2), []

    def reaches(at, point):
        return scores[at] >= about[point]["thresholds"][about["classes"][classes[at]]]

    for at in np.argsort(-scores):
        if reaches(at, "review") and all(
            iou(boxes[at], boxes[other]) <= 0.6 for other in kept if classes[other] == classes[at]
        ):
            kept.append(at)
    reasons = reasons_as_documented(folder, rgb)
    decision = "alarm" if any(reaches(at, "alarm") for at in kept) else "review" if kept or reasons else "clear"
    return decision, reasons, (boxes[kept] + (left, top) * 2) / scale


def test_an_export_can_be_called_from_its_document_alone(trained, bundle, bags, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(trained.root)
    scores = json.loads(cli("export", bundle.folder, tmp_path / "out", "--format", "onnx", "--json").out)
    assert scores["written"]["val_map50"] == pytest.approx(scores["reference"]["val_map50"], abs=0.005)
    assert "Decide" in (tmp_path / "out" / "DECISIONS.md").read_text()
    exported = Bundle.load(tmp_path / "out")
    # The sample's bags fill their frames, so cropping is switched on here, and they are put on a wide belt.
    cropping = Variant(backend="onnx", device="cpu", crop_margin=8, shapes=[[64, 64], [64, 96], [96, 96]])
    exported.with_changes(exported.files, variant=cropping).save(tmp_path / "cropping")
    for place, bag in enumerate(bags[:12]):
        belt = Image.new("RGB", (240, 200), "white")
        belt.paste(Image.open(bag).crop((30, 30, 130, 130)), (10 * place, 8 * place))
        belt.save(tmp_path / f"{place}.png")
    belts, spoiled = sorted(tmp_path.glob("*.png")), [tmp_path / f"{name}.bmp" for name in ("flat", "plate")]
    Image.new("RGB", (160, 160), "white").save(spoiled[0])
    Image.fromarray(cv2.circle(np.array(Image.open(bags[0])), (80, 80), 40, 0, -1)).save(spoiled[1])
    for folder, images in ((tmp_path / "out", bags[:12] + spoiled), (tmp_path / "cropping", belts)):
        results = Detector.load(folder).scan(images)
        assert len({result.decision for result in results}) > 1
        for image, result in zip(images, results, strict=True):
            decision, reasons, boxes = decided_as_documented(folder, image)
            assert (decision, reasons) == (result.decision, result.reasons)
            np.testing.assert_allclose(boxes, boxes_of(result), atol=0.05)
