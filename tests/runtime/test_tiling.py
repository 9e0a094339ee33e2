"""Cropping and tiling must never hide anything."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.core.preprocessing import Preprocessing
from threatscope.runtime.tiling import MAX_SHAPES, choose_shapes, split_into_tiles

sides = st.integers(1, 700)


def covered(rgb, tiles):
    mask = np.zeros(rgb.shape[:2], bool)
    for tile in tiles:
        left, top, right, bottom = tile.box_xyxy
        assert np.array_equal(tile.network_input()[: bottom - top, : right - left], rgb[top:bottom, left:right])
        assert tile.network_input().shape[:2] == tile.shape
        mask[top:bottom, left:right] = True
    return mask


@pytest.mark.parametrize(
    ("background", "objects", "shape"),
    [
        (255, [(70, 70, 1, 252)], (32, 32)),
        (255, [(0, 100, 5, 0), (251, 100, 5, 0)], (256, 32)),
        (255, [(0, 0, 5, 0)], (32, 32)),
        (255, [(40, 10, 50, 90), (70, 180, 40, 120)], (96, 224)),
        (0, [(100, 100, 20, 3)], (32, 32)),
        (200, [], (256, 256)),
    ],
    ids=["one faint pixel", "at the edges", "in a corner", "two bags", "dark background", "empty"],
)
def test_a_crop_is_small_and_keeps_every_object(background, objects, shape):
    rgb = np.full((256, 256, 3), background, np.uint8)
    for top, left, side, level in objects:
        rgb[top : top + side, left : left + side, 1] = level
    (tile,) = split_into_tiles(rgb, 256, margin=0, stride=32)
    assert tile.shape == shape
    assert covered(rgb, [tile])[(rgb != background).any(2)].all()


@given(sides, sides, st.integers(0, 255), st.sampled_from([0, 8, 24]), st.booleans(), st.integers(0, 999))
def test_whatever_differs_from_the_background_is_in_some_tile(height, width, background, margin, fixed, seed):
    rng, rgb = np.random.default_rng(seed), np.full((height, width, 3), background, np.uint8)
    for _ in range(rng.integers(4)):
        rgb[rng.integers(height), rng.integers(width), rng.integers(3)] = background + (3 if background < 128 else -3)
    shapes = [[64, 96], [160, 64], [256, 256]] * fixed
    tiles = split_into_tiles(rgb, 256, margin, shapes, stride=32)
    assert covered(rgb, tiles)[(rgb != background).any(2)].all()
    assert not fixed or all(list(tile.shape) in shapes for tile in tiles)


@given(sides, sides)
def test_an_object_of_a_quarter_tile_lies_whole_in_one(height, width):
    tiles = split_into_tiles(np.zeros((height, width, 3), np.uint8), 128, stride=32)
    for side, axis in ((width, 0), (height, 1)):
        spans = {(tile.box_xyxy[axis], tile.box_xyxy[axis + 2]) for tile in tiles}
        assert all(any(low <= at and min(at + 32, side) <= high for low, high in spans) for at in range(side))


@pytest.mark.parametrize(
    ("size_wh", "tile", "longer_side"),
    [((4000, 3000), None, 400), ((1200, 800), None, 400), ((6000, 1000), None, 2000), ((4000, 3000), 2000, 800)],
)
def test_only_long_images_are_tiled_unless_a_tile_is_set(size_wh, tile, longer_side):
    assert Preprocessing(image_size=400, aspect=1.2, tile=tile).longer_side(*size_wh) == longer_side


@given(st.lists(st.tuples(st.integers(1, 10), st.integers(1, 10)), min_size=1, max_size=60))
def test_few_shapes_are_chosen_and_the_last_holds_anything(cells):
    shapes = choose_shapes([(32 * rows, 32 * columns) for rows, columns in cells], 320)
    assert (len(shapes) <= MAX_SHAPES, shapes[-1]) == (True, [320, 320])
    assert choose_shapes([(64, 32), (96, 96)] * len(cells), 320) == [[64, 32], [96, 96], [320, 320]]


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from([0, 5, 8, 24, 64]), st.integers(0, 99))
def test_a_crop_is_the_least_on_the_grid_that_holds_the_content_and_its_margin(height, width, margin, seed):
    rng = np.random.default_rng(seed)
    rgb = np.full((height + 2, width + 2, 3), (200, 220, 255), np.uint8)
    points_yx = 1 + rng.integers((height, width), size=(3, 2))
    rgb[*points_yx.T, rng.integers(3, size=3)] = 210
    start = np.maximum(points_yx.min(0) - margin, 0) // 32 * 32
    end = np.minimum(-(-(points_yx.max(0) + 1 + margin) // 32) * 32, rgb.shape[:2])
    (tile,) = split_into_tiles(rgb, 256, margin, stride=32)
    assert tile.box_xyxy == (*start[::-1], *end[::-1])
