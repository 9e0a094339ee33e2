"""Whether a heat map explains its own detection: where it peaks, and what blanking its hottest pixels does."""

from collections import defaultdict
from itertools import combinations

import numpy as np

from benchmarks.models import package_model
from threatscope import Detector
from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.boxes import iou
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.models.heat_maps import Explainer
from threatscope.runtime.tiling import background

METHODS = ("layercam", "gradcam++")
LEAST_PEAKS_INSIDE = 0.9
BLANKED_SHARE = 0.1  # Of the area of the detection's box.
SAME_OBJECT_IOU = 0.5
SAME_MAP_CORRELATION = 0.9


def run(sample=None, real=None, split="test", images=None):
    """Measure the real YOLOv8n and, if its folder is given, the sample's models."""
    real_project = ProjectPaths(real) if real else package_model("yolov8")
    scans = measure(real_project, "yolov8", "xray", split, images, blank=True)
    drops = scans["mean_score_drop"]
    met = scans["peaks_inside"]["layercam"] >= LEAST_PEAKS_INSIDE * scans["detections"]
    # The middle of the box is a reference, and no part of the target: it is placed by the box, which a map is not.
    met &= all(drops["layercam"] > drops[rival] for rival in ("gradcam++", "random_pixels", "random_patch"))
    figures = {"real_scans": scans}
    if sample:
        project = ProjectPaths(sample)
        models = load_params(project.params).models
        rows = {name: measure(project, name, model.train.dataset, split) for name, model in models.items()}
        inside = sum(row["peaks_inside"]["layercam"] for row in rows.values())
        met &= inside >= LEAST_PEAKS_INSIDE * sum(row["detections"] for row in rows.values())
        figures["generated_sample"] = rows
    return {"met": bool(met), **figures}


def measure(project, model, dataset, split, images=None, blank=False):
    """Return the figures of every threat that a model lists in a split. A context class's large box is too easy."""
    detector = Detector.load(project.model(model).bundle)
    explainer = Explainer(detector)
    shards = Shards(project.derived(dataset, "original"))
    hashes = Dataset.load(project.derived(dataset, "split")).in_split(split).images["sha256"]
    hashes = sorted(hashes)[:images]  # The order of hashes is a random one.
    rng = np.random.default_rng(0)
    inside = defaultdict(list)
    same_map = defaultdict(list)
    drops = defaultdict(list)
    for sha256 in hashes:
        pixels = shards.pixels(sha256)
        detections = detector.scan(pixels)[0].detections
        threats = [detection for detection in detections if detection.name not in detector.manifest.context]
        heats = {}
        for method in METHODS:
            heats[method] = [explanation.heat for explanation in explainer.explain(pixels, threats, method)]
            inside[method] += map(peaks_inside, heats[method], threats)
            same_map[method] += pairs_with_the_same_map(heats[method], threats)
        if blank and threats:  # Only the best threat of each image, so that no image counts twice.
            rankings = {method: heats[method][0] for method in METHODS} | random_rankings(pixels, threats[0], rng)
            for name, drop in zip(rankings, score_drops(detector, pixels, threats[0], rankings.values()), strict=True):
                drops[name].append(drop)
    figures = {
        "images": len(hashes),
        "detections": len(inside["layercam"]),
        "peaks_inside": {method: sum(flags) for method, flags in inside.items()},
        "pairs_of_one_class": len(same_map["layercam"]),
        "pairs_with_the_same_map": {method: sum(flags) for method, flags in same_map.items()},
    }
    if blank:
        figures["blanked_detections"] = len(drops["layercam"])
        figures["mean_score_drop"] = {name: round(float(np.mean(values)), 3) for name, values in drops.items()}
        figures["layercam_drops_more_than"] = {
            name: int(np.greater(drops["layercam"], drops[name]).sum()) for name in drops if name != "layercam"
        }
    return figures


def peaks_inside(heat, detection):
    """Return whether the centre of the hottest pixel lies in the box. A map without heat has no peak."""
    y, x = np.add(np.unravel_index(heat.argmax(), heat.shape), 0.5)
    x1, y1, x2, y2 = detection.box_xyxy
    return bool(heat.any() and x1 <= x <= x2 and y1 <= y <= y2)


def pairs_with_the_same_map(heats, detections):
    """For each two detections of one class whose boxes do not meet, return whether their maps are nearly the same."""
    flags = []
    for (first_heat, first), (second_heat, second) in combinations(zip(heats, detections, strict=True), 2):
        if first.name == second.name and not iou(np.array(first.box_xyxy), np.array(second.box_xyxy)):
            flags.append(bool(np.corrcoef(first_heat.ravel(), second_heat.ravel())[0, 1] > SAME_MAP_CORRELATION))
    return flags


def random_rankings(pixels, detection, rng):
    """Return (H, W) rankings of the box's pixels that know nothing of the model: scattered, a patch, and the middle."""
    x1, y1, x2, y2 = detection.box_xyxy
    y, x = np.indices(pixels.shape[:2]) + 0.5
    in_box = (x1 <= x) & (x <= x2) & (y1 <= y) & (y <= y2)
    return {
        "random_pixels": in_box * rng.random(in_box.shape),
        "random_patch": in_box / (1 + np.hypot(x - rng.uniform(x1, x2), y - rng.uniform(y1, y2))),
        "middle_of_box": in_box / (1 + np.hypot(x - (x1 + x2) / 2, y - (y1 + y2) / 2)),
    }


def score_drops(detector, pixels, detection, rankings):
    """Return the share of its score that a detection loses when each ranking's top pixels become background."""
    x1, y1, x2, y2 = detection.box_xyxy
    count = max(1, round(BLANKED_SHARE * (x2 - x1) * (y2 - y1)))
    images = []
    for ranking in rankings:
        blanked = pixels.copy()
        blanked.reshape(-1, 3)[np.argpartition(-ranking.ravel(), count)[:count]] = background(pixels)
        images.append(blanked)
    class_id = detector.manifest.classes.index(detection.name)
    drops = []
    for remaining in detector.predict(images):
        overlaps = iou(remaining.boxes_xyxy, np.array(detection.box_xyxy))
        is_same = (remaining.class_ids == class_id) & (overlaps >= SAME_OBJECT_IOU)
        drops.append(1 - float(remaining.scores.max(initial=0, where=is_same)) / detection.score)
    return drops
