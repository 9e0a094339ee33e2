"""Arrays and tensors give what their pixels give as a file, or an error that names the cause."""

import sys

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from threatscope import Detector, ImageError, UsageError
from threatscope.io.images import decode
from threatscope.runtime.tensors import from_tensor

from projects import command

NOISE = torch.rand(3, 40, 50, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained.model("gema").bundle)


@pytest.fixture(scope="module")
def rgb(trained, detector):
    """An image that raises an alarm."""
    files = sorted(trained.raw("xray").rglob("*.jpg"))[:20]
    return next(detector.decode(result.source) for result in detector.scan(files) if result.decision == "alarm")


def essence(result):
    return result.decision, result.reasons, result.score, result.detections


def as_png(pixels):
    return cv2.imencode(".png", pixels if pixels.ndim == 2 else pixels[..., ::-1])[1].tobytes()


@pytest.mark.parametrize(
    "convert",
    [
        lambda chw: chw,
        lambda chw: chw.contiguous(),
        lambda chw: chw / 255,
        lambda chw: (chw / 255).requires_grad_() * 1,
        lambda chw: (chw / 255).half(),
        lambda chw: (chw / 255).bfloat16(),
        lambda chw: (chw.double() / 255)[None],
        lambda chw: [chw[None]],
        lambda chw: torch.cat([chw, torch.full_like(chw[:1], 255)]),
    ],
)
def test_a_tensor_gives_the_result_of_its_file(detector, rgb, convert):
    (result,) = detector.scan(convert(torch.from_numpy(rgb.copy()).permute(2, 0, 1)))
    assert essence(result) == essence(detector.scan(as_png(rgb))[0])


def test_a_batch_gives_a_result_for_each_image_even_from_a_reused_buffer(detector, rgb):
    images = [rgb, rgb[::-1], rgb[:, ::-1]]
    wanted = [essence(result) for result in detector.scan(images)]
    batch = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
    buffer = torch.empty_like(batch[0])
    for results in (detector.scan(batch), detector.stream(batch), detector.scan(map(buffer.copy_, batch))):
        assert [essence(result) for result in results] == wanted


def test_a_stream_does_not_take_one_image_for_many_grey_ones(detector, rgb):
    wanted = [essence(result) for result in detector.stream([rgb])]
    for image in (rgb, torch.from_numpy(rgb.copy()).permute(2, 0, 1)):
        assert [essence(result) for result in detector.stream(image)] == wanted
    assert len(list(detector.stream(np.stack([rgb[..., 0]] * 2)))) == 2


@given(st.integers(0, 1000), st.integers(2, 255), st.sampled_from([1, 3]), st.sampled_from([None, [0, 4095]]))
def test_floats_from_eight_bits_come_back_exactly_however_dark(seed, brightest, channels, window):
    pixels = np.random.default_rng(seed).integers(0, brightest + 1, (channels, 9, 7), np.uint8)
    decoded = from_tensor(torch.from_numpy(pixels) / 255, window)
    np.testing.assert_array_equal(np.atleast_3d(decoded), pixels.transpose(1, 2, 0))


def test_a_deep_tensor_goes_through_the_window_as_its_file_does():
    deep = (4095 * NOISE[0].numpy()).astype(np.uint16)
    np.testing.assert_array_equal(from_tensor(torch.from_numpy(deep), [100, 4000]), decode(as_png(deep), [100, 4000]))
    with pytest.raises(ImageError, match="which value their 1 stands for"):
        from_tensor(NOISE, [100, 4000])


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ((NOISE - 0.45) / 0.22, "standardised"),
        (2 * NOISE - 1, "standardised"),
        (255 * NOISE, "divide by 255"),
        (NOISE / 255, "divided by too much"),
        (NOISE.round().byte(), "only 0 and 1"),
        ((255 * NOISE).long(), "int64"),
        (NOISE > 0.5, "bool"),
        (NOISE.where(NOISE < 0.99, torch.nan), "not numbers"),
        (NOISE.permute(1, 2, 0), "channels last"),
        (NOISE.permute(1, 2, 0)[None], "channels last"),
        (NOISE[:, :, :3], "channels last"),
        (NOISE[:2], "1 or 3 channels"),
        (NOISE[:, :0], "not an image"),
        (NOISE[0, 0], "not an image"),
        (torch.cat([NOISE, NOISE[:1]]), "four grey images"),
        ([torch.stack([NOISE, NOISE])], "is a batch"),
        (NOISE.to("meta"), "cannot be read"),
        (NOISE.to_sparse(), "cannot be read"),
        (NOISE.numpy(), "move them last"),
        (((NOISE - 0.45) / 0.22).permute(1, 2, 0).numpy(), "window"),
    ],
)
def test_what_is_ambiguous_is_an_error_that_names_the_cause(detector, image, cause):
    (result,) = detector.scan(image)
    assert result.decision == "error"
    assert cause in result.error


def test_bgr_applies_to_the_users_arrays_and_tensors_alone(trained, detector, rgb):
    for_opencv = Detector(detector.bundle, detector.runner, channel_order="bgr")
    assert (detector.channel_order, for_opencv.channel_order) == ("rgb", "bgr")
    assert "channel_order='rgb'" in repr(detector)
    wanted = detector.scan(rgb)[0]
    bgr = rgb[..., ::-1].copy()
    assert essence(detector.scan(bgr)[0]) != essence(wanted)
    for image in (bgr, torch.from_numpy(bgr).permute(2, 0, 1), as_png(rgb)):
        result = for_opencv.scan(image)[0]
        assert essence(result) == essence(wanted)
        np.testing.assert_array_equal(result.plot(), wanted.plot())
    np.testing.assert_array_equal(next(for_opencv.stream([bgr])).plot(bgr), wanted.plot())
    np.testing.assert_array_equal(for_opencv.decode(bgr), rgb)
    # Evaluation and videos decode to RGB by themselves.
    assert essence(for_opencv.scan_named([("frame", rgb)], alone=True)[0]) == essence(wanted)
    with pytest.raises(UsageError, match="rgb, bgr"):
        Detector.load(trained.model("gema").bundle, channel_order="BGR")


def test_scanning_and_drawing_an_array_import_no_torch(trained):
    script = (
        "import sys, numpy, threatscope;"
        "result = threatscope.Detector.load('.').scan(numpy.zeros((64, 64, 3), 'uint8'))[0];"
        "print(result.plot().shape, 'torch' in sys.modules)"
    )
    assert command(trained.model("gema").bundle, sys.executable, "-c", script).stdout == "(64, 64, 3) False\n"
