import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from threatscope.core.wiener import wiener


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
