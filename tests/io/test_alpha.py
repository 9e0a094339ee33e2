import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from threatscope.core.errors import ImageError
from threatscope.io.images import decode, from_array, from_pillow

from image_files import GUN, PLAIN, deep, png, saved, tiff, with_alpha

READERS = [
    from_array,
    lambda rgba: from_array(rgba / 255),
    lambda rgba: from_pillow(Image.fromarray(rgba)),
    lambda rgba: decode(png(rgba)),
    lambda rgba: decode(png(deep(rgba))),
    lambda rgba: decode(tiff(rgba, extrasamples=["unassalpha"])),
]
IS_GUN = cv2.fillPoly(np.zeros(PLAIN.shape[:2], np.uint8), [GUN], 1).astype(bool)
ROWS, COLUMNS = np.indices(IS_GUN.shape)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    "alpha",
    [
        0,
        1,
        128,
        255 * (COLUMNS < 50),
        np.where(COLUMNS < 50, 255, 100),
        255 * (ROWS + COLUMNS == 0),
        255 * (np.hypot(ROWS - 40, COLUMNS - 30) < 25),
        255 * ~IS_GUN,
        np.where(IS_GUN, 150, 255),
        PLAIN[..., 1],
    ],
    ids=["zero", "one", "half", "side", "faded side", "a pixel", "a disc", "the gun", "faded gun", "brightness"],
)
def test_picture_under_transparent_pixels_is_shown(read, alpha):
    assert np.array_equal(read(with_alpha(PLAIN, alpha)), PLAIN)


@pytest.mark.parametrize("read", READERS)
def test_a_picture_in_the_alpha_and_another_under_it_is_refused(read):
    with pytest.raises(ImageError, match="without transparency"):
        read(with_alpha(np.where(IS_GUN[..., None], PLAIN, 200), 255 * np.roll(IS_GUN, -50, 1)))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("filling", [0, 255, (0, 255, 0), np.uint8(ROWS * 97)[..., None]])
def test_a_cut_out_lies_on_white_whatever_fills_its_background(read, filling):
    is_visible = IS_GUN.copy()
    is_visible[47:52, 64:72] = False
    colour = np.where(is_visible[..., None], PLAIN + 100, np.uint8(filling))
    assert np.array_equal(read(with_alpha(colour, 255 * is_visible)), np.where(is_visible[..., None], colour, 255))


@pytest.mark.parametrize(("kind", "options"), [("WEBP", {}), ("WEBP", {"lossless": True}), ("AVIF", {}), ("GIF", {})])
def test_a_cut_out_lies_on_white_after_an_encoder_has_filled_it(kind, options):
    pixels = decode(saved(with_alpha(PLAIN, 255 * IS_GUN), kind, **options))
    assert pixels[~IS_GUN].mean() > 254
    assert pixels[IS_GUN].mean() < 60


@pytest.mark.parametrize("read", READERS)
def test_a_picture_that_is_drawn_in_the_alpha_is_read(read):
    assert np.array_equal(read(with_alpha(np.zeros_like(PLAIN), 255 * IS_GUN))[..., 0], 255 * ~IS_GUN)


@pytest.mark.parametrize("read", READERS)
def test_a_threat_in_a_hole_of_a_cut_out_is_shown(read):
    is_bag = np.hypot(ROWS - 50, COLUMNS - 72) < 38
    colour = np.where(is_bag[..., None], PLAIN, 255)
    assert np.array_equal(read(with_alpha(colour, 255 * (is_bag & ~IS_GUN))), colour)


@pytest.mark.parametrize("read", READERS)
def test_a_threat_at_the_outline_of_a_cut_out_is_shown(read):
    is_bag = np.hypot(ROWS - 50, COLUMNS - 50) < 32
    colour = np.where((is_bag | IS_GUN)[..., None], PLAIN, 255)
    assert np.array_equal(read(with_alpha(colour, 255 * (is_bag & ~IS_GUN))), colour)


def test_a_colour_key_that_matches_the_threat_does_not_erase_it():
    assert np.array_equal(decode(saved(PLAIN, "PNG", transparency=(10, 20, 70))), PLAIN)
    indexed = Image.fromarray(PLAIN).quantize()
    indexed.info["transparency"] = indexed.getpixel((70, 50))
    assert from_pillow(indexed)[IS_GUN].max() < 80


@given(arrays(np.uint8, st.tuples(st.integers(1, 5), st.integers(1, 5), st.just(4)), elements=st.integers(0, 255)))
@example(np.arange(16, dtype=np.uint8).reshape(4, 1, 4) * 17)
@example(np.arange(8, dtype=np.uint8).reshape(1, 2, 4) * 36)
def test_tiny_images_with_any_alpha_are_read(rgba):
    assert from_array(rgba).shape == (*rgba.shape[:2], 3)
