"""The checks by themselves, fitted to generated scans."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, spatial

from threatscope.datasets.dataset import SLICE
from threatscope.datasets.sample import scenes
from threatscope.packaging.fit_checks import fit_checks, upper_limit
from threatscope.runtime.dense_regions import find_dense_regions
from threatscope.runtime.familiarity import LEAST_SPACING, NEIGHBOURS, KnownImages
from threatscope.runtime.image_checks import ImageChecks

from builders import in_memory


def drawn(scene, count, seed):
    rng = np.random.default_rng(seed)
    pictures = (scene(rng, number)[0] for number in range(count))
    return [rgb if rgb.ndim == 3 else np.dstack([rgb] * 3) for rgb in pictures]


def bags(count, seed=0):
    return drawn(lambda rng, number: scenes.draw_bag(rng, number % 2), count, seed)


def bodies(count, seed=0):
    return drawn(lambda rng, number: scenes.draw_body_scan(rng, rng.uniform(0.8, 1.2), number % 2), count, seed)


def photos(count, seed=0):
    return drawn(lambda rng, number: scenes.draw_photo(rng, number % 2, number % 3 == 0), count, seed)


def in_other_colours(images):
    return [np.ascontiguousarray(rgb[..., [1, 2, 0]]) for rgb in images]


def fitted(images, reasons=None, **columns):
    """`columns` give each image a value. By default all are for validation, and none is tied to another."""
    columns = {"split": ["val"] * len(images), "cluster": range(len(images))} | columns
    rows = [
        {"name": str(place), "uses": 1, **{name: values[place] for name, values in columns.items()}}
        for place in range(len(images))
    ]
    dataset = in_memory(rows)
    return fit_checks(dataset, dict(zip(dataset.images["sha256"], images, strict=True)).get, reasons)


def share(checks, images, reason=None):
    reasons_by_image = [checks.check(rgb).reasons for rgb in images]
    return np.mean([reason in reasons if reason else bool(reasons) for reasons in reasons_by_image])


@pytest.fixture(scope="module")
def known():
    return bags(200)


@pytest.fixture(scope="module")
def new():
    return bags(100, 1)


@pytest.fixture(scope="module")
def checks(known):
    return ImageChecks.from_files(fitted(known).checks.to_files())


def test_new_scans_of_the_same_kind_pass_and_other_kinds_do_not(checks, new):
    assert share(checks, new) <= 0.03
    for others in (photos(20), bodies(20), in_other_colours(new[:20])):
        assert share(checks, others, "unfamiliar") == 1


@pytest.mark.parametrize(
    "fault",
    [
        lambda rgb: rgb[..., ::-1],
        lambda rgb: 255 - rgb,
        lambda rgb: rgb // 2,
        lambda rgb: rgb[..., [1, 1, 1]],
        lambda rgb: cv2.GaussianBlur(rgb, (0, 0), 3),
        lambda rgb: rgb * (np.arange(160) != 80).astype(np.uint8)[:, None, None],
    ],
    ids=["BGR", "negative", "dim", "grey", "blurred", "dead line"],
)
def test_a_scanners_fault_is_unfamiliar(checks, new, fault):
    assert share(checks, [np.ascontiguousarray(fault(rgb)) for rgb in new[:20]], "unfamiliar") >= 0.95


def test_a_fleet_is_familiar_and_a_third_scanner_is_not(known, new):
    fleet = fitted(known[:170] + in_other_colours(known[170:])).checks
    assert share(fleet, new) <= 0.05
    assert share(fleet, in_other_colours(new)) <= 0.05
    assert share(fleet, in_other_colours(in_other_colours(new[:20])), "unfamiliar") >= 0.9


def test_a_small_validation_set_is_filled_up_from_training_but_not_with_another_scanner_or_from_test(known, new):
    images = known[:100] + in_other_colours(known[100:160]) + photos(20)
    columns = {
        "split": ["val"] * 10 + ["train"] * 150 + ["test"] * 20,
        SLICE + "difficulty": ["a"] * 100 + ["b"] * 60 + ["a"] * 20,
    }
    checks = fitted(images, **columns).checks
    assert len(checks.known.histograms) == 100
    assert share(checks, new) <= 0.05
    assert share(checks, in_other_colours(new[:20]) + photos(20), "unfamiliar") == 1


def test_validation_images_are_judged_as_if_they_were_new(known):
    """Six odd views of one bag vouch for each other once they are known, but would not as strangers."""
    odd = [np.roll(in_other_colours(known[:1])[0], shift, 0) for shift in range(6)]
    checks, referrals = fitted(known * 4 + odd, cluster=[*list(range(200)) * 4, *[200] * 6])
    assert share(checks, odd) == 0
    assert all(referrals[str(place)] == ["unfamiliar"] for place in range(800, 806))


@given(st.integers(0, 999), st.integers(3, 8), st.tuples(*[st.integers(0, 150)] * 3))
def test_a_plate_of_any_shape_and_dark_colour_is_opaque_and_has_its_box(checks, new, seed, corners, colour):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, np.pi) + np.linspace(0, 2 * np.pi, corners, endpoint=False)
    outline = rng.uniform(50, 110, 2) + rng.uniform(35, 48, (corners, 1)) * np.c_[np.cos(angles), np.sin(angles)]
    doubts = checks.check(cv2.fillPoly(new[2 * (seed % 50)].copy(), [outline.astype(int)], colour))
    assert "opaque" in doubts.reasons
    (box,) = doubts.opaque_boxes_xyxy
    assert box == pytest.approx([*outline.min(0), *outline.max(0)], abs=7)


def test_only_xrays_get_the_dark_alarm_unless_it_is_asked_for(checks):
    assert checks.limits.reasons == ["blank", "opaque", "unfamiliar"]
    for images in (bodies(30), photos(30)):
        assert fitted(images).checks.limits.reasons == ["blank", "unfamiliar"]
    assert fitted(photos(30), ["opaque"]).checks.check(np.zeros((99, 99, 3), np.uint8)).reasons == ["opaque"]
    assert not fitted(photos(30), []).checks.check(np.zeros((99, 99, 3), np.uint8)).reasons


@given(st.integers(1, 300), st.integers(1, 300), st.tuples(*[st.integers(0, 255)] * 3))
def test_a_flat_image_of_any_size_and_colour_is_blank(checks, height, width, colour):
    noise = np.random.default_rng(0).integers(-2, 3, (height, width, 3))
    assert checks.check((colour + noise).clip(0, 255).astype(np.uint8)).reasons == ["blank"]


def test_one_small_object_is_not_blank(checks):
    rgb = np.full((416, 416, 3), 255, np.uint8)
    rgb[200:208, 200:230] = 100
    assert "blank" not in checks.check(rgb).reasons


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_tiny_set_still_gives_checks(known, count):
    assert share(fitted(known[:count], cluster=[0] * count).checks, photos(5)) == 1


@given(st.integers(0, 999))
def test_dense_regions_agree_with_scipy(seed):
    rgb = cv2.resize(np.random.default_rng(seed).integers(0, 110, (9, 12, 3), np.uint8), (90, 70))
    labels, _ = ndimage.label(ndimage.grey_closing(rgb.max(2), 3, mode="nearest") <= 48, np.ones((3, 3)))
    wanted = [
        (np.sqrt((labels == number).sum()), (columns.start, rows.start, columns.stop, rows.stop))
        for number, (rows, columns) in enumerate(ndimage.find_objects(labels), 1)
    ]
    regions = [(region.side, region.box_xyxy) for region in find_dense_regions(rgb, {"dark": 4})]
    assert sorted(regions) == sorted(region for region in wanted if region[0] > 4)


def test_the_outlier_score_agrees_with_a_tree_search():
    points = np.random.default_rng(0).random((81, 8)).astype(np.float16).astype(np.float32)
    known, _ = KnownImages.fit(points[1:], np.arange(80))
    tree = spatial.KDTree(points[1:])
    spacings = np.maximum(tree.query(points[1:], NEIGHBOURS + 1)[0][:, 1:].mean(1), LEAST_SPACING)
    distances, places = tree.query(points[0], NEIGHBOURS)
    assert known.outlier_score(points[0]) == pytest.approx(distances.mean() / spacings[places].mean(), rel=1e-4)


def test_a_limit_keeps_near_its_rate_and_a_stray_image_does_not_move_it():
    samples = np.random.default_rng(0).exponential(size=(200, 400))
    assert np.mean([np.exp(-upper_limit(values, 0.004)) for values in samples]) == pytest.approx(0.004, abs=0.002)
    assert upper_limit([*samples[0], 1000], 0.004) < 1.5 * upper_limit(samples[0], 0.004)
