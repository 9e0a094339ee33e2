"""What the checks on images refer, on real images and on spoiled copies of them, and what they cost."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl

from benchmarks.faults import NOT_TUNED_TO, PLATES, TUNED_TO
from benchmarks.models import files_of, packaged, prepared
from benchmarks.timing import interleaved, real_data
from threatscope import Detector
from threatscope.core.preprocessing import resize_longer_side
from threatscope.datasets.dataset import CORNERS, Dataset
from threatscope.datasets.storage import Shards
from threatscope.packaging.fit_checks import fit_checks

MOST_CLEAR, MOST_OWN, MOST_NEW_PEOPLE, MOST_COST = 0.03, 0.03, 0.05, 0.1
SPOILED = 100  # Images for each fault.
ROUNDS = 7


def run():
    project = packaged("yolov8")
    detector = Detector.load(project.model("yolov8").bundle)
    test = Dataset.load(project.derived("xray", "split")).in_split("test")
    files = files_of(project, "xray", test)
    bags = [
        (detector.decode(file), test.boxes.filter(image=name).select(CORNERS).to_numpy())
        for file, name in zip(files, test.images["name"], strict=True)
    ]

    def found(pattern):
        return sorted(real_data().glob(pattern))

    own = _outcome(detector, files)
    must_refer = {
        "bags with threats from another scanner": _outcome(detector, found("other-scanner/threat/*")),
        "photos": _outcome(detector, found("photos/*/images/*")),
        "body scans": _outcome(detector, found("body/images/*")),
        **{name: _outcome(detector, _spoiled(bags, plate)) for name, plate in PLATES.items()},
    }
    people, cost = _new_people(), _cost(detector, files)
    met = max(row["clear"] for row in must_refer.values()) <= MOST_CLEAR and own["reason"] <= MOST_OWN
    return {
        "met": met and people["all"] <= MOST_NEW_PEOPLE and cost["share"] < MOST_COST,
        "variant": str(detector.manifest.variant),
        "own_test_scans": own,
        "must_refer": must_refer,
        "clean bags from another scanner": _outcome(detector, found("other-scanner/clean/*")),
        "faults": {
            name: _outcome(detector, _spoiled(bags[:SPOILED], fault))
            for name, fault in (TUNED_TO | NOT_TUNED_TO).items()
        },
        "new_people": people,
        "photos": _photos([rgb for rgb, _ in bags[:SPOILED]]),
        "cost": cost,
    }


def _spoiled(images, fault):
    rng = np.random.default_rng(0)
    return (np.ascontiguousarray(fault(rgb, boxes, rng)) for rgb, boxes in images)


def _outcome(detector, images):
    results = detector.scan(images)
    return {
        "images": len(results),
        "reason": _share(result.reasons for result in results),
        "clear": _share(result.decision == "clear" for result in results),
        "clear_without_checks": _share(not result.detections for result in results),
        "reasons": Counter(reason for result in results for reason in result.reasons),
    }


def _share(flags):
    return round(float(np.mean([bool(flag) for flag in flags])), 4)


def _cost(detector, files):
    unchecked = Detector(detector.bundle, detector.runner)
    unchecked.checks = None
    seconds = interleaved({"with": lambda: detector.scan(files), "without": lambda: unchecked.scan(files)}, ROUNDS)
    rates = {name: round(len(files) / time, 1) for name, time in seconds.items()}
    return {"share": round(1 - seconds["without"] / seconds["with"], 3), "images_a_second": rates}


def _at_scale(name, longer_side):
    """The dataset, and its images by hash. The checks need no network."""
    project = prepared(name)
    dataset, shards = Dataset.load(project.derived(name, "split")), Shards(project.derived(name, "original"))
    return dataset, {
        sha256: resize_longer_side(shards.pixels(sha256), longer_side) for sha256 in dataset.images["sha256"]
    }


def _new_people():
    """Each person in turn is the test set, and the next is the validation set."""
    dataset, images = _at_scale("body", 640)
    people, referred = dataset.images["group"].unique().sort().to_list(), {}
    for person, validated in zip(people, [*people[1:], people[0]], strict=True):
        split = pl.col("group").replace_strict({person: "test", validated: "val"}, default="train")
        turned = replace(dataset, images=dataset.images.with_columns(split=split))
        checks = fit_checks(turned, images.get, None).checks
        referred[person] = [checks.check(images[key]).reasons for key in turned.in_split("test").images["sha256"]]
    everyone = _share(reasons for scans in referred.values() for reasons in scans)
    return {"all": everyone, **{person: _share(scans) for person, scans in referred.items()}}


def _photos(bags):
    """The share of images that get a reason from checks that were fitted to photos."""
    dataset, images = _at_scale("photos", 320)
    checks = fit_checks(dataset, images.get, None).checks
    test = [(images[sha256], None) for sha256 in dataset.in_split("test").images["sha256"]]
    inputs = {"own": (rgb for rgb, _ in test), "bags": (resize_longer_side(rgb, 320) for rgb in bags)}
    inputs |= {name: _spoiled(test, fault) for name, fault in TUNED_TO.items()}
    return {name: _share(checks.check(rgb).reasons for rgb in given) for name, given in inputs.items()}
