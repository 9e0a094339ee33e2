"""Heat maps explain their own detection, and lie where their pixels do."""

from itertools import product

import numpy as np
import pytest
import torch

from benchmarks.heat_maps import peaks_inside, random_rankings, score_drops
from threatscope import Detection, Detector, ImageError, UsageError
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.models.heat_maps import Explainer, layer_cam
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.variant import Variant

SIDE = 160  # Of the sample's images. The network sees them at 96.


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained.model("gema").bundle)


@pytest.fixture(scope="module")
def armed(trained, detector):
    """Test images that raise an alarm."""
    shards = Shards(trained.derived("xray", "original"))
    hashes = Dataset.load(trained.derived("xray", "split")).in_split("test").images["sha256"]
    images = [shards.pixels(sha256) for sha256 in hashes]
    return [image for image, result in zip(images, detector.scan(images), strict=True) if result.decision == "alarm"]


def with_settings(trained, crop_margin=None, **preprocessing):
    bundle = Bundle.load(trained.model("gema").bundle)
    preprocessing = bundle.manifest.preprocessing.model_copy(update=preprocessing)
    return Detector(bundle.with_changes({}, variant=Variant(crop_margin=crop_margin), preprocessing=preprocessing))


def test_layer_cam_matches_its_formula():
    activations, gradients = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0)).double()
    wanted = torch.zeros(4, 5).double()
    for k, i, j in product(range(3), range(4), range(5)):
        wanted[i, j] += max(gradients[k, i, j], 0) * activations[k, i, j]
    torch.testing.assert_close(layer_cam(activations, gradients), wanted.clamp(min=0))


def test_nine_in_ten_maps_peak_inside_their_own_box(detector, armed):
    explanations = [explanation for image in armed for explanation in detector.explain(image)]
    assert len(explanations) > 20
    assert np.mean([peaks_inside(explanation.heat, explanation.detection) for explanation in explanations]) >= 0.9


def test_blanking_the_hottest_pixels_costs_more_than_blanking_random_ones(detector, armed):
    rng = np.random.default_rng(0)
    drops = []
    for image in armed[:20]:
        best = detector.explain(image)[0]
        patch = random_rankings(image, best.detection, rng)["random_patch"]
        drops.append(score_drops(detector, image, best.detection, [best.heat, patch]))
    hottest, random = np.mean(drops, axis=0)
    assert hottest > random


def test_two_copies_of_an_object_get_a_map_each_unless_the_method_is_by_class(trained, armed):
    detector = with_settings(trained, image_size=192, aspect=None)
    twice = np.hstack([armed[0], armed[0]])

    def shares_on_the_left(method):
        best = {}
        for explanation in detector.explain(twice, method):
            side = "left" if explanation.detection.box_xyxy[2] < SIDE else "right"
            best.setdefault(side, explanation.heat[:, :SIDE].sum() / explanation.heat.sum())
        return best["left"], best["right"]

    assert shares_on_the_left("layercam") == pytest.approx((1, 0), abs=0.1)
    assert shares_on_the_left("gradcam++") == pytest.approx((0.5, 0.5), abs=0.25)


@pytest.mark.parametrize(
    ("size_hw", "corner_yx", "settings"),
    [
        pytest.param((SIDE + 20, 320), (0, 160), {"image_size": 192, "aspect": None}, id="padded"),
        pytest.param((480, 480), (320, 160), {"image_size": 288, "crop_margin": 8}, id="cropped"),
        pytest.param((SIDE, 880), (0, 600), {}, id="tiled"),
    ],
)
def test_the_heat_lies_on_the_feature_map_cell_that_has_it(trained, armed, monkeypatch, size_hw, corner_yx, settings):
    """Heat is put on one known cell: that of the logit. It must come out at the centre of that cell's pixels."""
    detector = with_settings(trained, **settings)
    image = np.full((*size_hw, 3), armed[0][0, 0], np.uint8)
    top, left = corner_yx
    image[top : top + SIDE, left : left + SIDE] = armed[0]
    detection = detector.scan(image)[0].detections[0]
    prepared = detector.prepare(image)
    explainer = Explainer(detector)
    assert peaks_inside(explainer.explain(image, [detection])[0].heat, detection)

    tile_heat = explainer._tile_heat
    wanted_xy = []

    def one_hot_cell(activations, gradients):
        rows, columns = gradients.abs().sum(0).nonzero().T
        heat = torch.zeros(activations.shape[1:])
        heat[int(rows.median()), int(columns.median())] = 1
        wanted_xy.append((np.array([columns.median(), rows.median()]) + 0.5) / heat.shape[::-1])
        return heat

    def noting_the_tile(origin, *arguments):
        heat = tile_heat(origin, *arguments)
        tile = origin.tile
        assert tile.left > 0 or tile.rgb.shape[:2] != tile.shape
        wanted_xy.append((wanted_xy.pop() * tile.shape[::-1] + (tile.left, tile.top)) * prepared.scale_xy)
        return heat

    monkeypatch.setattr("threatscope.models.heat_maps.layer_cam", one_hot_cell)
    monkeypatch.setattr(explainer, "_tile_heat", noting_the_tile)
    heat = explainer.explain(image, [detection])[0].heat
    assert heat.shape == size_hw
    assert np.argwhere(heat > 0.9).mean(0)[::-1] + 0.5 == pytest.approx(wanted_xy[0], abs=1.5)


def test_the_box_has_no_part_in_the_heat(detector, armed):
    explanation = detector.explain(armed[0])[0]
    detection = explanation.detection
    wider = Detection(detection.name, detection.score, np.add(detection.box_xyxy, [-0.3, -0.3, 0.3, 0.3]).tolist())
    np.testing.assert_array_equal(Explainer(detector).explain(armed[0], [wider])[0].heat, explanation.heat)


def test_an_explanation_gives_arrays_and_pictures_that_outlive_the_buffer(detector, armed):
    buffer = armed[0].copy()
    explanations = detector.explain(buffer)
    picture = explanations[0].plot()
    buffer[:] = 0
    assert [explanation.detection for explanation in explanations] == detector.scan(armed[0])[0].detections
    heat = explanations[0].heat
    assert (heat.shape, heat.min(), heat.max(), picture.shape) == ((SIDE, SIDE), 0, 1, (640, 640, 3))
    np.testing.assert_array_equal(explanations[0].plot(), picture)
    assert "data:image/jpeg;base64," in explanations[0]._repr_html_()


def test_an_unreadable_image_and_an_unknown_method_are_refused(detector, armed):
    with pytest.raises(ImageError, match=r"missing\.png"):
        detector.explain("missing.png")
    with pytest.raises(UsageError, match="layercam, gradcam"):
        detector.explain(armed[0], "gradcam")
