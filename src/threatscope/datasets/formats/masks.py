"""Finds the picture files that are masks of other images. They are labels, though we do not read them as such."""

import posixpath
import re
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from threatscope.config.names import fold
from threatscope.core.errors import ImageError
from threatscope.datasets.formats.file_tree import FileTree, name_prefixes
from threatscope.io.file_names import stem, suffix
from threatscope.io.images import decode, read_image_file

# Folders that hold nothing but masks when their files are named after images.
_MASK_FOLDER = re.compile(r"segmentation.*|.*masks|gt(fine|coarse)|.*annot|ground[ _-]?truths?|panoptic.*|.*pixelmaps")
# These may as well hold photos, of a class called `mask` for one, so their pixels must tell.
_PERHAPS_MASK_FOLDER = re.compile(r".*mask.*|(gt|seg|ann|label|instance|semantic|target|truth|trimap).*")
_MASK_ENDING = re.compile(r"[ ._-](masks?|gt|seg|segmentation|label)([ ._-]?\d+)?\.\w+$", re.IGNORECASE)
_MOST_MASK_LEVELS = 32
_MIN_FLAT_SHARE = 0.8  # Of a lossless mask's pixels, at least this share equal their neighbour.
_MIN_BLACK_SHARE = 0.5  # Of a JPEG mask's pixels.
_MAX_GREY_SHARE = 0.02  # Of a JPEG mask's pixels.
_LOSSY = (".jpg", ".jpeg")


def find_masks(tree: FileTree) -> dict[str, list[str]]:
    """Return each picture file that is a mask, with the images that it may belong to by its name, if any."""
    by_folder = defaultdict(list)
    for name in tree.images:
        by_folder[posixpath.dirname(name)].append(name)
    # The folders that hold the whole dataset say nothing of its files, whatever they are called.
    shared = posixpath.commonpath(list(by_folder))
    parts = {folder: fold(folder.removeprefix(shared)).split("/") for folder in by_folder}
    mask_folders = {folder for folder in by_folder if any(map(_MASK_FOLDER.fullmatch, parts[folder]))}
    possible_mask_folders = {folder for folder in by_folder if any(map(_PERHAPS_MASK_FOLDER.fullmatch, parts[folder]))}

    has_jpegs = any(name.lower().endswith(_LOSSY) for name in tree.images)
    masks: dict[str, list[str]] = {}
    for folder, names in by_folder.items():
        if folder in mask_folders or folder in possible_mask_folders:
            images_by_mask = {name: _images_of_mask(tree, name, mask_folders) for name in names}
            is_paired = any(images_by_mask.values())
            may_be_photos = suffix(names[0]) in _LOSSY or any("image" in part for part in parts[folder])
            is_certain_by_name = folder in mask_folders and is_paired and not may_be_photos
            if is_certain_by_name or ((folder in mask_folders or is_paired) and _look_like_masks(tree, names)):
                masks |= images_by_mask
                continue
        masks |= _masks_among_images(tree, names, has_jpegs)
    return {name: [image for image in images if image not in masks] for name, images in masks.items()}


def _images_of_mask(tree: FileTree, mask: str, mask_folders: set[str]) -> list[str]:
    """Return the images in other folders that share the longest start of the mask's name: `a` for `a_gtFine.png`."""
    excluded = mask_folders | {posixpath.dirname(mask)}
    for start in name_prefixes(stem(mask)):
        named = tree.images_with_stem(start, mask) or tree.images_with_stem(start + "_leftImg8bit", mask)
        if images := [image for image in named if posixpath.dirname(image) not in excluded]:
            return images
    return []


def _masks_among_images(tree: FileTree, names: list[str], has_jpegs: bool) -> dict[str, list[str]]:
    """Return the masks in a folder of any name, each with its images.

    `a_mask.png` is a mask of `a.jpg` by its name. `a_mask.jpg` and `a.png` are masks only if they look like one.
    """
    masks: dict[str, list[str]] = {}
    suspects: dict[str, list[str]] = {}
    for name in names:
        is_lossy = name.lower().endswith(_LOSSY)
        ending = _MASK_ENDING.search(name)
        images = tree.images_with_stem(posixpath.basename(name[: ending.start()]), name) if ending else []
        if images and is_lossy:
            suspects[name] = images
        elif images:
            masks[name] = images
        elif has_jpegs and not is_lossy:
            twins = [twin for twin in tree.images_with_stem(stem(name), name) if suffix(twin) in _LOSSY]
            if twins:
                suspects[name] = twins
    return masks | suspects if suspects and _look_like_masks(tree, list(suspects)) else masks


def _pixels(tree: FileTree, name: str) -> NDArray[np.uint8] | None:
    """Return the file's pixels as a (pixels, channels) array, or None if it cannot be decoded."""
    try:
        pixels = decode(read_image_file(tree.root / name), window=(0, 255))
    except ImageError:
        return None
    return pixels.reshape(pixels.shape[0] * pixels.shape[1], -1)


def _look_like_masks(tree: FileTree, names: list[str]) -> bool:
    """Return whether the files look like masks, judged by the first, the middle and the last."""
    return all(_looks_like_a_mask(tree, name) for name in sorted({names[0], names[len(names) // 2], names[-1]}))


def _looks_like_a_mask(tree: FileTree, name: str) -> bool:
    """Return whether a picture has a black background and flat patches of a few colours, which a scan has not."""
    pixels = _pixels(tree, name)
    if pixels is None:
        return False
    histogram = np.bincount(pixels.max(1), minlength=256)
    black = histogram[0]
    if suffix(name) in _LOSSY:  # Only a mask in black and white survives compression.
        grey = histogram[16:240].sum()
        return bool(black >= _MIN_BLACK_SHARE * len(pixels) and grey <= _MAX_GREY_SHARE * len(pixels))
    flat = (pixels[1:] == pixels[:-1]).all(1).sum()
    return bool(black and np.count_nonzero(histogram) <= _MOST_MASK_LEVELS and flat >= _MIN_FLAT_SHARE * len(pixels))


def is_blank(tree: FileTree, mask: str) -> bool:
    """Return whether the mask is all background."""
    pixels = _pixels(tree, mask)
    return pixels is not None and not pixels.any()
