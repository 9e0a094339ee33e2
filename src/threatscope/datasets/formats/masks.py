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
_LOSSY = (".jpg", ".jpeg")


def find_masks(tree: FileTree) -> dict[str, list[str]]:
    """Each mask, and the images that it may belong to by its name. There may be none."""
    by_folder = defaultdict(list)
    for name in tree.images:
        by_folder[posixpath.dirname(name)].append(name)
    # The folders that hold the whole dataset say nothing of its files, whatever they are called.
    shared = posixpath.commonpath(list(by_folder))
    parts = {folder: fold(folder.removeprefix(shared)).split("/") for folder in by_folder}
    sure = {folder for folder in by_folder if any(map(_MASK_FOLDER.fullmatch, parts[folder]))}
    perhaps = {folder for folder in by_folder if any(map(_PERHAPS_MASK_FOLDER.fullmatch, parts[folder]))}

    has_jpegs = any(name.lower().endswith(_LOSSY) for name in tree.images)
    masks: dict[str, list[str]] = {}
    for folder, names in by_folder.items():
        if folder in sure or folder in perhaps:
            owners = {name: _owners(tree, name, sure) for name in names}
            is_paired = any(owners.values())
            may_be_photos = suffix(names[0]) in _LOSSY or any("image" in part for part in parts[folder])
            names_tell = folder in sure and is_paired and not may_be_photos
            if names_tell or ((folder in sure or is_paired) and _look_like_masks(tree, names)):
                masks |= owners
                continue
        masks |= _masks_among_images(tree, names, has_jpegs)
    return {name: [image for image in images if image not in masks] for name, images in masks.items()}


def _owners(tree: FileTree, mask: str, mask_folders: set[str]) -> list[str]:
    """The images in other folders that have the longest start of the mask's name: `a` for `a_gtFine_color.png`."""
    excluded = mask_folders | {posixpath.dirname(mask)}
    for start in name_prefixes(stem(mask)):
        named = tree.images_called(start, mask) or tree.images_called(start + "_leftImg8bit", mask)
        if images := [image for image in named if posixpath.dirname(image) not in excluded]:
            return images
    return []


def _masks_among_images(tree: FileTree, names: list[str], has_jpegs: bool) -> dict[str, list[str]]:
    """In a folder of any name: `a_mask.png` for `a.jpg`, or an `a_mask.jpg` or `a.png` that looks like a mask."""
    masks: dict[str, list[str]] = {}
    suspects: dict[str, list[str]] = {}
    for name in names:
        is_lossy = name.lower().endswith(_LOSSY)
        ending = _MASK_ENDING.search(name)
        if images := ending and tree.images_called(posixpath.basename(name[: ending.start()]), name):
            (suspects if is_lossy else masks)[name] = images
        elif has_jpegs and not is_lossy:
            twins = [twin for twin in tree.images_called(stem(name), name) if suffix(twin) in _LOSSY]
            if twins:
                suspects[name] = twins
    return masks | suspects if suspects and _look_like_masks(tree, list(suspects)) else masks


def _pixels(tree: FileTree, name: str) -> NDArray[np.uint8] | None:
    """(pixels, channels), or None for a file that cannot be decoded."""
    try:
        pixels = decode(read_image_file(tree.root / name), window=(0, 255))
    except ImageError:
        return None
    return pixels.reshape(pixels.shape[0] * pixels.shape[1], -1)


def _look_like_masks(tree: FileTree, names: list[str]) -> bool:
    """By the first, the middle and the last of them."""
    return all(_looks_like_a_mask(tree, name) for name in sorted({names[0], names[len(names) // 2], names[-1]}))


def _looks_like_a_mask(tree: FileTree, name: str) -> bool:
    """A mask has a black background, and flat patches of a few colours. Noise and shading give a scan many more."""
    if (pixels := _pixels(tree, name)) is None:
        return False
    counts = np.bincount(pixels.max(1), minlength=256)
    if suffix(name) in _LOSSY:  # Only a mask in black and white survives compression.
        return bool(counts[0] >= 0.5 * len(pixels) and counts[16:240].sum() <= 0.02 * len(pixels))
    repeats = (pixels[1:] == pixels[:-1]).all(1).sum()
    return bool(counts[0] and np.count_nonzero(counts) <= _MOST_MASK_LEVELS and repeats >= 0.8 * len(pixels))


def is_blank(tree: FileTree, mask: str) -> bool:
    """Whether the mask is all background."""
    pixels = _pixels(tree, mask)
    return pixels is not None and not pixels.any()
