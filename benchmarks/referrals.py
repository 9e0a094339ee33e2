"""Measures which images the checks refer, among real images and faulty versions of them, and what the checks cost."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl

from benchmarks.faults import NOT_TUNED_TO, PLATES, TUNED_TO
from benchmarks.models import image_files, package_model, prepare_project
from benchmarks.timing import real_data, time_in_turns
from threatscope import Detector
from threatscope.core.letterbox import resize_longer_side
from threatscope.datasets.dataset import CORNERS, Dataset
from threatscope.datasets.storage import Shards
from threatscope.packaging.fit_checks import fit_checks

MOST_CLEAR = 0.03  # Of the images that must be referred.
MOST_TEST_SCANS_REFERRED = 0.03
MOST_NEW_PEOPLE_REFERRED = 0.05
MOST_COST = 0.1  # Of a scan's time.
IMAGES_PER_FAULT = 100
ROUNDS = 7


def run():
    """Return the shares of images that get a reason and that are `clear`, for each kind of input."""
    project = package_model("yolov8")
    detector = Detector.load(project.model("yolov8").bundle)
    test = Dataset.load(project.derived("xray", "split")).in_split("test")
    files = image_files(project, "xray", test)
    bags = [
        (detector.decode(file), test.boxes.filter(image=name).select(CORNERS).to_numpy())
        for file, name in zip(files, test.images["name"], strict=True)
    ]

    def real_files(pattern):
        return sorted(real_data().glob(pattern))

    test_scans = _count_decisions(detector, files)
    must_refer = {
        "bags with threats from another scanner": _count_decisions(detector, real_files("other-scanner/threat/*")),
        "photos": _count_decisions(detector, real_files("photos/*/images/*")),
        "body scans": _count_decisions(detector, real_files("body/images/*")),
        **{name: _count_decisions(detector, _apply_fault(bags, plate)) for name, plate in PLATES.items()},
    }
    people = _new_people()
    cost = _cost(detector, files)
    met = (
        max(row["clear"] for row in must_refer.values()) <= MOST_CLEAR
        and test_scans["reason"] <= MOST_TEST_SCANS_REFERRED
    )
    return {
        "met": met and people["all"] <= MOST_NEW_PEOPLE_REFERRED and cost["share"] < MOST_COST,
        "variant": str(detector.manifest.variant),
        "own_test_scans": test_scans,
        "must_refer": must_refer,
        "clean bags from another scanner": _count_decisions(detector, real_files("other-scanner/clean/*")),
        "faults": {
            name: _count_decisions(detector, _apply_fault(bags[:IMAGES_PER_FAULT], fault))
            for name, fault in (TUNED_TO | NOT_TUNED_TO).items()
        },
        "new_people": people,
        "photos": _photos([rgb for rgb, _ in bags[:IMAGES_PER_FAULT]]),
        "cost": cost,
    }


def _apply_fault(images, fault):
    """Yield each of `images`, which are pairs of pixels and boxes, with a fault from `faults.py` applied."""
    rng = np.random.default_rng(0)
    return (np.ascontiguousarray(fault(rgb, boxes, rng)) for rgb, boxes in images)


def _count_decisions(detector, images):
    """Scan images, and return the shares that get a reason and that are `clear`, with and without the checks."""
    results = detector.scan(images)
    return {
        "images": len(results),
        "reason": _share(result.reasons for result in results),
        "clear": _share(result.decision == "clear" for result in results),
        "clear_without_checks": _share(not result.detections for result in results),
        "reasons": Counter(reason for result in results for reason in result.reasons),
    }


def _share(flags):
    """Return the share of `flags` that are true."""
    return round(float(np.mean([bool(flag) for flag in flags])), 4)


def _cost(detector, files):
    """Return the share of a scan's time that the checks take, and the images a second with and without them."""
    unchecked = Detector(detector.bundle, detector.runner)
    unchecked.checks = None
    seconds = time_in_turns({"with": lambda: detector.scan(files), "without": lambda: unchecked.scan(files)}, ROUNDS)
    rates = {name: round(len(files) / time, 1) for name, time in seconds.items()}
    return {"share": round(1 - seconds["without"] / seconds["with"], 3), "images_a_second": rates}


def _load_resized(name, longer_side):
    """Return a dataset, and its resized images by their hashes. Fitting the checks needs no network."""
    project = prepare_project(name)
    dataset = Dataset.load(project.derived(name, "split"))
    shards = Shards(project.derived(name, "original"))
    return dataset, {
        sha256: resize_longer_side(shards.pixels(sha256), longer_side) for sha256 in dataset.images["sha256"]
    }


def _new_people():
    """Return the share of each person's scans that get a reason, when that person is the test set.

    The next person is then the validation set.
    """
    dataset, images = _load_resized("body", 640)
    people = dataset.images["group"].unique().sort().to_list()
    referred = {}
    for person, validated in zip(people, [*people[1:], people[0]], strict=True):
        split = pl.col("group").replace_strict({person: "test", validated: "val"}, default="train")
        resplit = replace(dataset, images=dataset.images.with_columns(split=split))
        checks = fit_checks(resplit, images.get, None).checks
        referred[person] = [checks.check(images[key]).reasons for key in resplit.in_split("test").images["sha256"]]
    everyone = _share(reasons for scans in referred.values() for reasons in scans)
    return {"all": everyone, **{person: _share(scans) for person, scans in referred.items()}}


def _photos(bags):
    """Return the share of each kind of input that gets a reason from checks that were fitted to photos."""
    dataset, images = _load_resized("photos", 320)
    checks = fit_checks(dataset, images.get, None).checks
    test = [(images[sha256], None) for sha256 in dataset.in_split("test").images["sha256"]]
    inputs = {"own": (rgb for rgb, _ in test), "bags": (resize_longer_side(rgb, 320) for rgb in bags)}
    inputs |= {name: _apply_fault(test, fault) for name, fault in TUNED_TO.items()}
    return {name: _share(checks.check(rgb).reasons for rgb in pictures) for name, pictures in inputs.items()}
