import numpy as np
import pytest
from PIL import Image

from threatscope.core.errors import ImageError
from threatscope.io.images import decode, from_array, from_pillow, inspect

from image_files import PLAIN, deep, grey, netpbm, packed_tiff, saved, tiff

GREY = grey(PLAIN)
READERS = [
    from_array,
    lambda values, window: decode(tiff(values), window),
    lambda values, window: from_pillow(Image.fromarray(values), window),
]


def with_hot(values, where):
    values[where] = 65535
    return values


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("values", "window", "said"),
    [
        (deep(GREY), [0, 4095], "clip"),
        (deep(GREY, 13), [0, 4095], "clip"),
        (deep(GREY), [500, 3500], "clip"),
        (deep(GREY, 12), [0, 1], "clip"),
        (deep(GREY, 12), [0, 65535], "flatten"),
        (deep(GREY, 14), [0, 65535], "flatten"),
        (np.float32(GREY / 255), [0, 4095], "flatten"),
        (np.float32(GREY / 170), None, "clip"),
        (np.float32(GREY / 25), None, "flatten"),
        (np.float32(GREY / 128 - 1), None, "clip"),
        (np.float32(GREY / 12 + 290), None, "flatten"),
        (deep(GREY, 12, np.int32) - 2000, None, "clip"),
        (-deep(GREY, 12, np.int32), None, "clip"),
        (deep(GREY, 12) + 32768, None, "flatten"),
        (with_hot(deep(GREY, 12), np.s_[:, 5]), None, "flatten"),
    ],
)
def test_a_window_that_would_lose_the_picture_is_refused(read, values, window, said):
    with pytest.raises(ImageError, match=f"would {said}"):
        read(values, window)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("values", "window", "expected"),
    [
        (with_hot(deep(GREY, 12), np.s_[0, 0]), None, GREY),
        (with_hot(deep(GREY, 12), np.s_[0]), [0, 4095], GREY),
        (deep(GREY, 12, np.int32) - 2000, [-2000, 2095], GREY),
        (deep(GREY), [0, 170 * 257], np.minimum(1.5 * GREY, 255)),  # Chosen to clip.
        (np.float32(GREY * 1.02), None, np.minimum(GREY * 1.02, 255)),
        (np.float32(GREY / 255 * 1.02), None, np.minimum(GREY * 1.02, 255)),
    ],
)
def test_a_window_that_fits_is_applied(read, values, window, expected):
    assert np.abs(read(values, window) - expected.astype(int)).max() <= 1


def test_ingest_and_training_read_what_the_window_clips():
    file = tiff(deep(GREY))
    assert decode(file, [0, 255], strict=False).min() == 255
    assert inspect(tiff(deep(GREY, 12, np.int16) - 2000)).white == 4095


@pytest.mark.parametrize("window", [None, [0, 4095], [0, 65535]])
def test_a_file_that_states_twelve_bits_fits_windows_of_twelve_and_sixteen(window):
    for file in (netpbm(deep(GREY, 12), 4095), packed_tiff(GREY, 12)):
        assert np.array_equal(decode(file, window), GREY)


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_few_bits_reach_white(bits):
    assert np.array_equal(decode(packed_tiff(GREY, bits)), deep(GREY, bits) * (255 // (2**bits - 1)))


def test_a_fax_is_read():
    black_and_white = np.uint8(GREY > 99) * 255
    assert np.array_equal(decode(saved(black_and_white, "TIFF", "1", compression="group4"))[..., 0], black_and_white)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_value_that_is_no_number_is_refused(value):
    values = GREY / 255
    values[7, 7] = value
    with pytest.raises(ImageError, match="not numbers"):
        decode(tiff(values))
