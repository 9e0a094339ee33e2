import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import signal

from threatscope.data.geometry import iou, one_polygon, outlines, upright
from threatscope.data.wiener import wiener
from threatscope.errors import ImageError
from threatscope.io.images import decode, decode_reduced, from_array, inspect

from builders import encoded, picture


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pixels_sizes_and_boxes_agree_on_exif_rotation(kind, orientation):
    stored = np.zeros((40, 64), np.uint8)
    stored[8:16, 8:32] = 255
    exif = Image.Exif()
    exif[274] = orientation
    file = encoded(Image.fromarray(stored), kind, exif=exif)
    pixels, facts = decode(file), inspect(file)
    assert (facts.height, facts.width) == pixels.shape == ((64, 40) if orientation > 4 else (40, 64))
    corners = upright(np.array([[8.0, 8], [32, 16]]), orientation, (facts.width, facts.height))
    x, y, width, height = cv2.boundingRect((pixels > 128).astype(np.uint8))
    assert [*corners.min(0), *corners.max(0)] == [x, y, x + width, y + height]


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("RGB", "WEBP"), ("RGB", "BMP")]
)
def test_colour_modes_come_out_as_rgb(mode, kind):
    file = encoded(Image.new("RGB", (16, 16), (204, 51, 0)).convert(mode), kind) + b"bytes after the end"
    assert decode(file)[8, 8].tolist() == pytest.approx([204, 51, 0], abs=3)


def test_transparency_lies_on_white():
    assert decode(encoded(Image.new("LA", (4, 4), (0, 0))))[0, 0].tolist() == [255] * 3
    assert from_array(np.zeros((4, 4, 4), np.uint8))[0, 0].tolist() == [255] * 3


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("channels", [1, 3])
def test_twelve_bits_in_sixteen_keep_their_contrast(suffix, channels):
    values = np.zeros((4, 4, channels), np.uint16)
    values[0, :3, -1] = 0, 2048, 4095  # OpenCV's last channel is red.
    file = cv2.imencode(suffix, values)[1].tobytes()
    assert np.atleast_3d(decode(file))[0, :3, 0].tolist() == [0, 128, 255]
    assert np.atleast_3d(decode(file, [2048, 3000]))[0, :3, 0].tolist() == [0, 0, 255]
    assert inspect(file).white == 4095


def claiming_size(side):
    file = bytearray(encoded(picture(0)))
    file[16:24] = struct.pack(">II", side, side)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize("read", [decode, inspect])
@pytest.mark.parametrize(
    ("file", "said"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (encoded(picture(0, (600, 500)), "JPEG")[:4000], "damaged"),
        (encoded(picture(0))[:400], "damaged"),
        (claiming_size(13_000), "over the limit"),
        (claiming_size(60_000), "over the limit"),
        (encoded(picture(0), "GIF", save_all=True, append_images=[picture(1)]), "several frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused(read, file, said):
    with pytest.raises(ImageError, match=said):
        read(file)


@given(st.integers(0, 999), st.integers(6, 200), st.sampled_from([6, 57, 2500]), st.sampled_from([3, 5, 7, 21]))
def test_the_filter_agrees_with_scipy_to_rounding(seed, height, width, size):
    plane = np.random.default_rng(seed).integers(0, 256, (height, width), np.uint8)
    assert np.abs(wiener(plane, size, cv2.BORDER_CONSTANT) - signal.wiener(plane.astype(float), size)).max() < 0.51


def test_the_filter_keeps_flat_images_edges_and_channels():
    flat = np.full((9, 1), 200, np.uint8)
    assert (wiener(flat, 5) == flat).all()
    noisy = np.random.default_rng(0).normal(200, 10, (40, 40)).astype(np.uint8)
    colour = wiener(np.dstack([noisy, np.zeros_like(noisy), noisy]), 5)
    assert colour[..., 1].max() == 0
    assert colour[..., 0].std() < noisy.std() / 2
    assert colour[0, :, 0].mean() == pytest.approx(200, abs=3)


corners = st.tuples(*[st.integers(0, 15)] * 2, *[st.integers(1, 15)] * 2).map(
    lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3])
)


@given(corners, corners)
def test_iou_equals_counting_pixels(first, second):
    masks = np.zeros((2, 30, 30), bool)
    for mask, (x1, y1, x2, y2) in zip(masks, (first, second), strict=True):
        mask[y1:y2, x1:x2] = True
    assert iou(np.array(first, float), np.array(second, float)) == pytest.approx(
        masks.all(0).sum() / masks.any(0).sum()
    )


def test_joined_outlines_enclose_only_their_parts():
    mask = np.zeros((60, 60), np.uint8)
    mask[0:20, 0:20] = mask[40:60, 30:50] = mask[5:25, 40:60] = 1
    assert cv2.contourArea(one_polygon(outlines(mask)).astype(np.float32)) == pytest.approx(3 * 19.5**2)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}])
def test_a_plain_jpeg_has_pillows_very_pixels(mode, options):
    content = encoded(picture(0, (101, 77)).convert(mode), "JPEG", **options)
    assert np.array_equal(decode(content), Image.open(io.BytesIO(content)))


@pytest.mark.parametrize("read", [decode, inspect, lambda content: decode_reduced(content, None, lambda *_: 100)])
def test_a_jpeg_that_has_lost_a_part_is_refused_and_padding_is_not(read):
    exif = Image.Exif()
    exif[274] = 1
    for options in ({}, {"exif": exif}):
        content = encoded(picture(0, (800, 600)), "JPEG", **options)
        read(content[:-2] + bytes(9) + content[-2:])
        read(padded := content.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1))
        read(cmyk := encoded(picture(0, (800, 600)).convert("CMYK"), "JPEG", **options))
        for whole in (content, padded, cmyk):
            with pytest.raises(ImageError, match="damaged"):
                read(whole[: len(whole) // 3] + whole[-2:])
