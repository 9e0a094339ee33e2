"""Decoding for the network."""

import cv2
import numpy as np
import pytest
from PIL import Image

from threatscope.io.images import decode, decode_reduced

from builders import encoded, picture


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_reduced_jpeg_is_the_same_picture_and_large_enough(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    content = encoded(picture(0, (1001, 603)), "JPEG", exif=exif)
    whole, (reduced, size_wh) = decode(content), decode_reduced(content, None, lambda *_: 200)
    assert (size_wh, max(reduced.shape)) == (whole.shape[1::-1], 251)
    assert (
        np.abs(cv2.resize(whole, reduced.shape[1::-1], interpolation=cv2.INTER_AREA) - reduced.astype(int)).mean() < 4
    )
