"""Faster variants, the check that they must pass, and exports."""

import json
from dataclasses import replace
from types import SimpleNamespace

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
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation import validation_subset
from threatscope.io.images import decode, decode_reduced
from threatscope.models.torch_backend import TorchRunner
from threatscope.packaging.graphs import Graphs
from threatscope.packaging.variants import Variants
from threatscope.runtime.bundle import Bundle, Variant
from threatscope.runtime.drift import Drift

from builders import encoded, in_memory, picture
from projects import command


@pytest.fixture(scope="module")
def bundle(trained):
    return Bundle.load(trained.model("gema").bundle)


@pytest.fixture(scope="module")
def variants(trained, bundle):
    return Variants(bundle, Dataset.load(trained.derived("xray", "split")), Shards(trained.derived("xray", "original")))


@pytest.fixture(scope="module")
def bags(trained):
    return sorted((trained.raw("xray") / "images").iterdir())[:40]


def threats(result):
    return np.array([one.box_xyxy for one in result.detections]).reshape(-1, 4)


def test_the_default_is_a_graph_that_kept_up_and_it_runs_without_torch(trained, bundle, bags):
    reference, *_, served = read_json(bundle.folder / "variants.json")
    assert (reference["variant"], bundle.manifest.variant.engine) == ("torch", "openvino")
    assert min(served[key] - reference[key] for key in ("val_map50", "val_pd", "val_pd_review")) >= -0.005
    said = command(trained.root, "threatscope", "scan", bundle.folder, bags[0], PYTHONPROFILEIMPORTTIME="1").said
    loaded = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "openvino" in loaded
    assert not loaded & {"torch", "ultralytics", "mlflow", "dvc", "scipy"}


def test_int8_and_half_precision_stay_close_and_have_thresholds_of_their_own(variants):
    for engine in ("int8", "int8-backbone", "cuda"):  # Half precision runs on a CPU too, slowly.
        before = len(variants.tried)
        variants.fastest([engine])
        scored, reference = variants.tried[before], variants.reference
        assert scored.map50 == pytest.approx(reference.map50, abs=0.05)
        assert scored.scanner.manifest.alarm != reference.scanner.manifest.alarm
        assert (b"FakeQuantize" in scored.scanner.bundle.files.get("model.xml", b"")) == (engine != "cuda")


def test_variants_are_compared_on_a_panel_and_thresholds_come_from_all_images(trained, bundle, monkeypatch):
    monkeypatch.setattr(validation_subset, "IMAGES", 10)
    monkeypatch.setattr(validation_subset, "OF_EACH_CLASS", 1)
    few = Variants(bundle, Dataset.load(trained.derived("xray", "split")), Shards(trained.derived("xray", "original")))
    assert len(few.panel.images) < len(few.validation.images) / 2
    whole = read_json(bundle.folder / "variants.json")[0]
    finished, map50 = few.finished(few.reference)
    assert map50 == pytest.approx(whole["val_map50"], abs=1e-3)
    assert finished.manifest.alarm != few.reference.scanner.manifest.alarm


def test_a_validation_image_that_the_window_refuses_does_not_stop_packaging(trained, bundle):
    dataset, original = Dataset.load(trained.derived("xray", "split")), Shards(trained.derived("xray", "original"))
    clipped = dataset.in_split("val").images["sha256"][1]
    deep = cv2.imencode(".png", original.pixels(clipped).astype(np.uint16) * 257)[1].tobytes()
    shards = SimpleNamespace(read_bytes=lambda sha256: deep if sha256 == clipped else original.read_bytes(sha256))
    steps = bundle.manifest.preprocessing.model_copy(update={"window": [0, 4095]})
    variants = Variants(bundle.with_changes({}, preprocessing=steps), dataset, shards)
    finished, _ = variants.finished(variants.reference)
    assert len(json.loads(finished.files["drift.json"])["score"]["all"]) == len(variants.validation.images) - 1


def test_a_variant_that_clears_more_threats_does_not_keep_up(variants):
    reference = variants.reference
    assert replace(reference, pd_review=reference.pd_review - 0.005).keeps_up_with(reference)
    assert not replace(reference, pd_review=reference.pd_review - 0.02).keeps_up_with(reference)


def test_a_panel_is_bounded_and_keeps_a_rare_class():
    names = [str(number) for number in range(5000)]
    boxes = [(name, "gun" if int(name) % 500 else "bomb", 0, 0, 9, 9) for name in names[:4000]]
    chosen = validation_subset.validation_subset(in_memory([{"name": name} for name in names], boxes, ("gun", "bomb")))
    assert 1000 < len(chosen.images) <= 1008
    assert (chosen.boxes["class"] == "bomb").sum() == 8
    assert len(chosen.images) - len(chosen.boxes) == pytest.approx(200, abs=40), "clean images keep their share"


def test_a_variant_that_loses_is_refused_and_nothing_is_exported(trained, bundle, cli, monkeypatch, tmp_path):
    calibrate = Graphs.int8
    monkeypatch.setattr(Graphs, "int8", lambda self, canvases, _: calibrate(self, [canvases[0] // 16]))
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
    part, canvas = rgb[top : top + shape[0], left : left + shape[1]], np.full((1, *shape, 3), 114, np.uint8)
    canvas[0, : part.shape[0], : part.shape[1]] = part
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    boxes, scores, classes = session.run(["boxes_xyxy", "scores", "classes"], {"rgb": canvas})
    boxes, kept = boxes.clip(0, part.shape[1::-1] * 2), []

    def reaches(at, point):
        return scores[at] >= about[point]["thresholds"][about["classes"][classes[at]]]

    for at in np.argsort(-scores):
        if reaches(at, "review") and all(
            iou(boxes[at], boxes[own]) <= 0.6 for own in kept if classes[own] == classes[at]
        ):
            kept.append(at)
    reasons = reasons_as_documented(folder, rgb)
    decision = "alarm" if any(reaches(at, "alarm") for at in kept) else "review" if kept or reasons else "clear"
    return decision, reasons, (boxes[kept] + (left, top) * 2) / scale


def test_an_export_can_be_called_from_its_document_alone(trained, bundle, bags, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(trained.root)
    assert cli("export", bundle.folder, tmp_path / "out", "--format", "onnx").status == 0
    assert "Decide" in (tmp_path / "out" / "DECISIONS.md").read_text()
    exported = Bundle.load(tmp_path / "out")
    # The sample's bags fill their frames, so cropping is switched on here, and they are put on a wide belt.
    cropping = Variant(engine="onnx", crop_margin=8, shapes=[[64, 64], [64, 96], [96, 96]])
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
            np.testing.assert_allclose(boxes, threats(result), atol=0.05)


def test_a_result_depends_on_no_neighbour_in_either_runtime(bundle, variants, bags):
    for scanner in (Detector(bundle), Detector(variants.reference.scanner.bundle, TorchRunner(variants.model))):
        together = scanner.scan([one for bag in bags[:12] for one in (bag, np.zeros((40, 900), np.uint8), b"bad")])
        for bag, result in zip(bags[:12], together[::3], strict=True):
            (alone,) = scanner.scan(bag)
            assert alone.decision == result.decision
            np.testing.assert_allclose(threats(alone), threats(result), atol=0.02)


def test_a_long_scan_is_tiled_so_that_its_threats_are_found_once(bundle, bags):
    scanner = Detector(bundle)
    (long,) = scanner.scan(np.hstack([np.asarray(Image.open(bag)) for bag in bags[:30]]))
    names, boxes = np.array([one.name for one in long.detections]), threats(long)
    found = [
        (iou(np.add(one.box_xyxy, [160 * place, 0] * 2), boxes) > 0.5).any()
        for place, bag in enumerate(scanner.scan(bags[:30]))
        for one in bag.detections
        if one.score > 0.5
    ]
    assert (long.decision, len(found) > 5) == ("alarm", True)
    assert np.mean(found) >= 0.8
    assert all((iou(box, boxes[names == name]) > 0.75).sum() == 1 for name, box in zip(names, boxes, strict=True))


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_reduced_jpeg_is_the_same_picture_and_large_enough(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    content = encoded(picture(0, (1001, 603)), "JPEG", exif=exif)
    whole, (reduced, size_wh) = decode(content), decode_reduced(content, None, lambda *_: 200)
    assert (size_wh, max(reduced.shape)) == (whole.shape[1::-1], 251)
    assert (
        np.abs(cv2.resize(whole, reduced.shape[1::-1], interpolation=cv2.INTER_AREA) - reduced.astype(int)).mean() < 4
    )


def test_drift_tells_a_changed_scanner_from_fewer_threats(trained, bundle, cli, tmp_path):
    test = Dataset.load(trained.derived("xray", "split")).in_split("train")
    clean = [trained.raw("xray") / name for name in test.images.filter(~test.has_threat())["name"]]
    mixed = [trained.raw("xray") / name for name in test.images["name"][:100]]
    drift, scanner = Drift(bundle), Detector(bundle)
    darker = [(np.asarray(Image.open(path)) * 0.8).astype(np.uint8) for path in mixed]
    for source, images in (("clean", clean), ("mixed", mixed), ("darker", darker), ("few", darker[:20])):
        for result in scanner.stream(images):
            drift.add(source, result.statistics)
    report = drift.report()
    assert (report["drifted"], report["sources"]["clean"]["judged"]) == (["darker"], True)
    assert "brightness" in report["sources"]["darker"]["drifted"]

    for place, pixels in enumerate(darker):
        Image.fromarray(pixels).save(tmp_path / f"{place}.png")
    done = cli("drift", bundle.folder, tmp_path, trained.raw("xray") / "images", "--json")
    assert (done.status, json.loads(done.out)["drifted"]) == (1, [str(tmp_path)])
    assert "as expected" in cli("drift", bundle.folder, trained.raw("xray") / "images").out
