import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from threatscope.config.datasets import Validate
from threatscope.datasets.sample import scenes
from threatscope.datasets.splitting.duplicates.alignment import align_pairs, unit_vectors
from threatscope.datasets.splitting.duplicates.near_duplicates import near_duplicates
from threatscope.datasets.splitting.duplicates.neighbours import connected_components, nearest_neighbours
from threatscope.datasets.validation.checks import validate_quickly
from threatscope.io.images import THUMBNAIL, inspect
from threatscope.io.padding_bars import find_unpadded_box

from builders import column, encoded, picture, read, rules, voc

TURNS = list(Image.Transpose)


def cropped(image, left, top, right, bottom):
    width, height = image.size
    return image.crop(
        (round(left * width), round(top * height), round((1 - right) * width), round((1 - bottom) * height))
    )


def thumbnails(images):
    return np.array([image.convert("L").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR) for image in images])


def sets_among(images):
    return connected_components(len(images), near_duplicates(thumbnails(images), {}).duplicates)


def noisy(image, rng, sigma):
    pixels = np.asarray(image.convert("L"))
    return Image.fromarray((pixels + rng.normal(0, sigma, pixels.shape)).clip(0, 255).astype(np.uint8))


def small_bag(seed):
    return Image.fromarray(scenes.draw_bag(np.random.default_rng(seed), 1)[0]).resize((128, 128))


@pytest.mark.parametrize(
    "draw",
    [lambda rng: scenes.draw_bag(rng, 1), lambda rng: scenes.draw_body_scan(rng, 1.0, False)],
    ids=["bags", "one person"],
)
def test_saved_turned_and_cropped_copies_are_found_among_look_alikes(tmp_path, draw):
    rng, files = np.random.default_rng(0), {}
    for number in range(100):
        image = Image.fromarray(draw(rng)[0])
        files[f"{number}.jpg"] = encoded(image, "JPEG", quality=95)
        if number >= 42:
            continue
        if number >= 21:
            image = cropped(image, *rng.permutation([0, 0.02, 0.05, 0.08]))
        if number % 3:
            image = image.transpose(TURNS[number % 7])
        side = (160, 100, 240)[number // 3 % 3]
        files[f"{number}-copy.jpg"] = encoded(image.resize((side, side)), "JPEG", quality=60)
    dataset = read(tmp_path, files)
    copies = column(dataset, "copies")
    assert [number for number in range(42) if copies[f"{number}.jpg"] != copies[f"{number}-copy.jpg"]] == []
    assert len(set(copies.values())) == 100
    assert dataset.images["sequence"].count() == 0
    assert "one-scene" not in rules(dataset)


@settings(max_examples=40, derandomize=True)
@given(st.integers(0, 999), st.tuples(*[st.floats(0, 0.1)] * 4), st.sampled_from(TURNS))
def test_any_crop_of_up_to_a_tenth_aligns_in_any_orientation_and_either_order(seed, margins, turn):
    image = picture(seed, (200, 160))
    images = thumbnails([image, cropped(image, *margins).transpose(turn), picture(seed + 1)])
    alignment = align_pairs(images, np.array([[0, 1], [1, 0], [0, 2]]))
    assert alignment.distance[:2].max() < 0.002
    assert alignment.distance[2] > 0.1
    assert not alignment.same_framing[:2].any()


@pytest.mark.parametrize("count", [1, 24])
def test_letterboxed_copies_are_found_with_bars_of_any_level_on_either_side(tmp_path, count):
    files = {}
    for number in range(count):
        image = picture(number, (200, 120) if number % 2 else (140, 200))
        files[f"{number}.png"] = encoded(image)
        for level in (0, 114, 255):
            padded = ImageOps.pad(image, (256, 256), color=(level,) * 3)
            files[f"{number}-{level}.jpg"] = encoded(padded, "JPEG", quality=80)
    dataset = read(tmp_path, files)
    copies, framing = column(dataset, "copies"), column(dataset, "framing")
    assert [name for name in files if copies[name] != copies[re.sub(r"-\d+\.jpg", ".png", name)]] == []
    assert len(set(copies.values())) == count
    assert framing["0.png"] != framing["0-0.jpg"]  # Its boxes lie elsewhere, which is no disagreement.


def test_bars_do_not_make_copies_of_look_alikes(tmp_path):
    files = {}
    for number in range(2):
        image = picture(0, (100, 240)).convert("L").point(lambda level: level // 4)
        image.paste(70, (20, 50 + 100 * number, 28, 58 + 100 * number))
        files[f"{number}.png"] = encoded(ImageOps.pad(image, (240, 240), color=255))
    whole = np.array([inspect(file).thumbnail for file in files.values()])
    assert len(near_duplicates(whole, {}).duplicates) == 1
    assert read(tmp_path, files).images["copies"].n_unique() == 2


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 20), st.integers(0, 20), st.integers(0, 255))
def test_what_lies_inside_the_bars_is_never_empty(height, width, rows, columns, level):
    inner = np.full((height, width), (level + 128) % 256, np.uint8)
    padded = np.pad(inner, ((rows, rows), (columns, columns)), constant_values=level)
    left, top, right, bottom = find_unpadded_box(padded) or (0, 0, *padded.shape[::-1])
    assert padded[top:bottom, left:right].size
    assert left <= columns + 1
    assert top <= rows + 1


def test_two_crops_are_joined_without_their_original():
    image = small_bag(0)
    assert len(set(sets_among([cropped(image, 0.08, 0, 0, 0.05), cropped(image, 0, 0.06, 0.07, 0)]))) == 1


def test_a_darker_copy_and_blank_images_among_many():
    images = [picture(seed) for seed in range(20)] + [Image.new("L", (50, 50), shade) for shade in range(0, 250, 50)]
    sets = sets_among([*images, images[0].point(lambda level: 0.7 * level + 10)])
    assert sets[0] == sets[-1]
    assert len(set(sets)) == len(images)


def test_many_close_copies_do_not_hide_a_crop_of_them():
    rng, image = np.random.default_rng(0), small_bag(0)
    versions = [noisy(version, rng, 1) for version in (image, cropped(image, 0.1, 0.1, 0, 0)) for _ in range(12)]
    sets = sets_among(versions + [picture(seed) for seed in range(20)])
    assert (len(set(sets[:24])), len(set(sets))) == (1, 21)


@pytest.mark.parametrize(("count", "sigma"), [(2, 3), (8, 14), (9, 14), (100, 3), (101, 3), (101, 14), (600, 8)])
def test_noisy_frames_of_a_still_camera_are_one_set_at_any_count(count, sigma):
    rng, image = np.random.default_rng(0), small_bag(0)
    assert len(set(sets_among([noisy(image, rng, sigma) for _ in range(count)]))) == 1


def test_a_dataset_of_one_scene_asks_for_a_group(tmp_path):
    rng, image = np.random.default_rng(0), small_bag(0)
    still, with_visitor = {}, {}
    for number in range(20):
        name, frame = f"{'ab'[number % 2]}_{rng.bytes(4).hex()}.png", noisy(image, rng, 3)
        still[name] = encoded(frame)
        x, y = 20 + 18 * (number % 5), 25 + 20 * (number // 5)
        frame.paste(0, (x, y, x + 5, y + 5))
        with_visitor[name] = encoded(frame)

    for folder, files, words in (("still", still, "20 of the 20 images"), ("visited", with_visitor, "still camera")):
        (finding,) = [
            finding for finding in read(tmp_path / folder, files).list_findings() if finding.rule == "one-scene"
        ]
        assert words in finding.message
        assert "--group" in finding.message
    assert "one-scene" not in rules(read(tmp_path / "visited", pattern="^(?P<day>.)_", group="day"))


def test_roboflow_copies_are_tied_by_name_and_blank_images_only_by_their_bytes(tmp_path):
    files = {"train/a_jpg.rf.01ab.jpg": 1, "test/a_jpg.rf.77ff.jpg": 2, "train/b_jpg.rf.01ab.jpg": 3}
    files |= {"train/a_jpg.rf.01ab_jpg.rf.55ee.jpg": 4}
    files |= {
        f"{name}.png": encoded(Image.new("L", (50, 50), shade))
        for name, shade in (("white", 255), ("white2", 255), ("grey", 128), ("black", 0))
    }
    copies = column(read(tmp_path, files), "copies")
    assert copies["train/a_jpg.rf.01ab.jpg"] == copies["test/a_jpg.rf.77ff.jpg"]
    assert copies["train/a_jpg.rf.01ab.jpg"] == copies["train/a_jpg.rf.01ab_jpg.rf.55ee.jpg"]
    assert copies["white.png"] == copies["white2.png"]
    assert len(set(copies.values())) == 5


@pytest.mark.parametrize(
    ("stem", "count", "sets"),
    [("-----", 3, 3), ("-", 3, 3), ("--2-", 3, 3), ("images-3-", 3, 3), ("gun", 18, 18), ("gun", 3, 1), ("12-3", 3, 1)],
)
def test_a_roboflow_stem_that_names_no_one_photo_joins_nothing(tmp_path, stem, count, sets):
    files = {f"{stem}_jpg.rf.{number:04x}.jpg": number for number in range(count)}
    files |= {f"other-{number // 3}_jpg.rf.{number:04x}.jpg": 100 + number for number in range(9)}
    assert read(tmp_path, files).images["copies"].n_unique() == sets + 3


def test_a_copy_is_found_in_a_set_of_two(tmp_path):
    files = {"a.png": 1, "b.jpg": encoded(picture(1).resize((200, 160)), "JPEG")}
    assert read(tmp_path, files).images["copies"].n_unique() == 1


def test_boxes_that_moved_with_a_mirrored_copy_do_not_disagree(tmp_path):
    files = {"a.png": 1, "mirrored.png": encoded(picture(1).transpose(Image.Transpose.FLIP_LEFT_RIGHT)), "same.jpg": 1}
    files |= {"a.xml": voc(("gun", 10, 10, 30, 30))}
    files |= dict.fromkeys(["mirrored.xml", "same.xml"], voc(("gun", 70, 10, 90, 30)))
    dataset = validate_quickly(read(tmp_path, files), Validate())
    assert dataset.images["copies"].n_unique() == 1
    assert [finding.image for finding in dataset.list_findings() if finding.rule == "copies-disagree"] == ["same.jpg"]


def test_the_trees_find_the_neighbour_that_a_full_comparison_finds():
    rng = np.random.default_rng(0)
    originals = rng.standard_normal((4500, 64), np.float32)
    vectors = unit_vectors(np.vstack([originals, originals + 0.5 * rng.standard_normal(originals.shape, np.float32)]))
    exact = np.argsort(-vectors[:500] @ vectors.T)[:, 1]
    neighbours = nearest_neighbours(vectors, 4, rng)
    assert np.mean(neighbours[:500, 0] == exact) > 0.99
    assert all(len({row, *others}) == 5 for row, others in enumerate(neighbours.tolist()))
