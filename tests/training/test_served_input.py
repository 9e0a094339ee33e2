"""A network is trained on the crop and the decoding that it will be served."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from threatscope.config.package import Package
from threatscope.config.training import Train
from threatscope.datasets.storage import Shards, ShardWriter
from threatscope.packaging.package import package_weights
from threatscope.runtime.detector import Detector
from threatscope.training import run
from threatscope.training.augmentation.collage import _keep_within_crop
from threatscope.training.augmentation.training_image import RunState
from threatscope.training.batches import Batches
from threatscope.training.job import Job

from builders import in_memory

SIDE = 1280
BAG_XYXY = (256, 384, 896, 1024)  # At 320 px, its edges lie on the stride's grid, so its crop holds no white.
GUN_XYXY = (256, 384, 376, 444)  # In a corner of the bag.


@pytest.fixture
def job(tmp_path):
    """Make jobs on large JPEGs of a noisy bag on white."""
    rows = [
        {"name": str(number), "width": SIDE, "height": SIDE, "split": "train" if number < 4 else "val", "uses": 1}
        for number in range(8)
    ]
    dataset = in_memory(rows, [(row["name"], "gun", *GUN_XYXY) for row in rows], ("gun",))
    writer = ShardWriter(tmp_path / "shards")
    rng = np.random.default_rng(0)
    for sha256 in dataset.images["sha256"]:
        pixels = np.full((SIDE, SIDE, 3), 255, np.uint8)
        x1, y1, x2, y2 = BAG_XYXY
        pixels[y1:y2, x1:x2] = rng.integers(0, 150, (y2 - y1, x2 - x1, 1))
        writer.add(sha256, cv2.imencode(".jpg", pixels)[1].tobytes())
    writer.finish(None)

    def make(**changes):
        settings = {"dataset": "d", "data": "split", "pixels": "original", "network": "swift", "kind": "xray"}
        settings |= {"image_size": 320, "steps": 2, "batch": 2}
        return Job(Train(**settings | changes), dataset, Shards(tmp_path / "shards"), tmp_path)

    return make


@pytest.mark.parametrize(
    ("changes", "crop_margin", "reduced_jpeg"),
    [
        ({}, 0, True),
        ({"network": "gema"}, 0, True),
        ({"image_size": SIDE}, 0, False),
        ({"kind": "photos"}, None, True),
        ({"network": "rtdetr"}, None, True),
        ({"recipe": "paper"}, None, False),
    ],
    ids=str,
)
def test_the_recipe_chooses_the_shortcuts(job, changes, crop_margin, reduced_jpeg):
    variant = job(**changes).variant
    assert (variant.crop_margin, variant.reduced_jpeg) == (crop_margin, reduced_jpeg)


def test_a_filtered_image_is_decoded_whole(job):
    filtered = job()
    filtered.shards.wiener = 3
    assert not filtered.variant.reduced_jpeg


def test_training_sees_the_very_pixels_that_the_packaged_model_is_served(job, monkeypatch, tmp_path):
    job = job()
    sha256 = job.training.images["sha256"][0]
    seen = {}
    run_trainer = run.run_trainer

    def look_and_train(job, cache, on_epoch):
        seen["cached"] = cache[sha256].copy()
        seen["collages"] = torch.cat([Batches(job, cache)[RunState(step)].rgb for step in range(3)])
        run_trainer(job, cache, on_epoch)

    monkeypatch.setattr(run, "run_trainer", look_and_train)
    trained = job.save_bundle(tmp_path / "bundle", run.train(job).weights)
    packaged = package_weights(trained, job.dataset, job.shards, Package(runtime="openvino"))
    assert len(packaged.comparison.all_scored) == 2, "no shortcut is on trial"

    detector = Detector(packaged.bundle)
    served = detector.prepare(job.shards.read_bytes(sha256))
    assert np.array_equal(served.rgb, seen["cached"])
    assert not np.array_equal(served.rgb, detector.prepare(job.shards.pixels(sha256)).rgb), "it is decoded small"
    (tile,) = detector.split_into_tiles(served)
    assert tile.box_xyxy == tuple(corner // 4 for corner in BAG_XYXY)
    # A window that was centred on the gun would be over half white.
    assert (seen["collages"] == 255).float().mean() < 0.02


@given(st.floats(-500, 500), st.floats(-100, 100), st.floats(1, 300))
def test_a_crop_covers_its_window_or_lies_inside_it_and_moves_no_further_than_it_must(shift, start, length):
    crop = np.array([start, start, start + length, start + length])
    moved = _keep_within_crop(np.array([shift, shift]), crop, (32, 32, 128, 128))[0]

    def fits(by):
        gaps = start + by - 32, 128 - (start + length + by)
        return max(gaps) <= 1e-9 or min(gaps) >= -1e-9

    assert fits(moved)
    assert moved == pytest.approx(shift) or not fits(moved + 1e-3 * np.sign(shift - moved))
