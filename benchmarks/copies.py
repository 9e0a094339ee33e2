"""Plants duplicates in each real set, and counts those that the search finds and the distinct images that it joins.

The search's limits were chosen on other planted duplicates than these.
"""

import io
import shutil
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image, ImageOps

from benchmarks.timing import real_data
from threatscope.config.datasets import Ingest
from threatscope.datasets.ingestion.ingest import ingest
from threatscope.datasets.splitting.duplicates.fingerprint import match_fingerprints
from threatscope.io.images import decode

# The share of each kind that must be found. Every duplicate is also resized and saved as a JPEG.
LEAST_FOUND = {"saved_again": 0.99, "turned": 0.98, "cropped": 0.9, "cropped_at_each_edge": 0.9}
MOST_JOINED = 0.001  # The share of a set's own images that may be wrongly joined.
PLANTED = 200  # Of each kind.
SCALES = (0.25, 0.4, 0.5, 0.75, 1.0, 1.0, 1.3)
JPEG_QUALITIES = (30, 50, 75, 90)
BAR_LEVELS = (0, 114, 255)  # Roboflow pads with black or white, and Ultralytics with grey.
# Pairs of the sets' own files that differ in their bytes, but show one picture when viewed side by side.
# This list is model-labelled.
TRUE_COPIES = {
    ("027312", "034885"), ("026148", "035246"), ("037476", "039961"),
    ("img_hod_003370", "img_hod_003372"), ("img_hod_001559", "img_hod_001712"), ("img_hod_001565", "img_hod_001762"),
    ("img_hod_001510", "img_hod_001859"),
}  # fmt: skip


def run():
    """Return the shares found and wrongly joined in each real set."""
    sets = {name: _measure_set(real_data() / name) for name in ("xray", "body", "photos")}
    met = all(
        result["wrongly_joined"] < MOST_JOINED
        and all(result["found"][kind] >= LEAST_FOUND[kind] for kind in LEAST_FOUND)
        for result in sets.values()
    )
    return {"met": met, "sets": sets}


def _measure_set(source):
    """Plant duplicates among a copy of the images in `source`, ingest them all, and return the search's figures."""
    rng = np.random.default_rng(2027)
    files = sorted(source.rglob("*.jpg"))
    kinds = np.repeat(list(LEAST_FOUND), PLANTED).tolist()
    origins = {file.name: (file.name, None) for file in files}
    with tempfile.TemporaryDirectory() as scratch:
        for file in files:
            shutil.copyfile(file, Path(scratch) / file.name)
        places = rng.choice(len(files), len(kinds), replace=False).tolist()
        # Padded duplicates have no target, and may be of an image that has another duplicate.
        places += np.random.default_rng(2028).choice(len(files), PLANTED, replace=False).tolist()
        for kind, place in zip(kinds + ["padded"] * PLANTED, places, strict=True):
            name = f"{rng.bytes(8).hex()}.jpg"
            origins[name] = (files[place].name, kind)
            (Path(scratch) / name).write_bytes(_make_duplicate(files[place], kind, rng))
        images = ingest(Path(scratch), Ingest(), "set").images
    planting = pl.DataFrame(
        [(name, *origin) for name, origin in origins.items()],
        dict.fromkeys(["name", "origin", "kind"], pl.String),
        orient="row",
    )
    originals = images.select(origin="name", picture="sha256", origin_set="copies", origin_print="fingerprint")
    images = images.join(planting, "name").join(originals, "origin")
    return _share_found(images) | _wrong_joins(images) | _share_found_by_fingerprint(images)


def _share_found(images):
    """Return, for each kind of planted duplicate, the share that was joined to its original."""
    share_found = images.drop_nulls("kind").group_by("kind").agg((pl.col("copies") == pl.col("origin_set")).mean())
    return {"found": dict(share_found.sort("kind").rows())}


def _wrong_joins(images):
    """Return the distinct images that were taken for duplicates, or for frames of a video."""
    originals = images.filter(pl.col("kind").is_null())
    sets = images.unique(["copies", "picture"]).group_by("copies").agg("origin").filter(pl.col("origin").list.len() > 1)
    joined = sorted(
        tuple(sorted(name.partition("_jpg")[0].removesuffix(".jpg") for name in names)) for names in sets["origin"]
    )
    wrong = [names for names in joined if names not in TRUE_COPIES]
    frames = originals.drop_nulls("sequence")["name"].sort().to_list()
    return {
        "wrongly_joined": (sum(map(len, wrong)) + len(frames)) / len(originals),
        "true_copies_joined": len(joined) - len(wrong),
        "others_joined": wrong,
        "taken_for_frames": frames,
    }


def _share_found_by_fingerprint(images):
    """Return what fingerprints alone recognise, as they must once the originals have been deleted."""
    originals = images.filter(pl.col("kind").is_null())
    uncropped = images.filter(pl.col("kind").is_in(["saved_again", "turned"]))
    recognised = match_fingerprints(uncropped["fingerprint"], originals["fingerprint"])
    sets = dict(originals.select("fingerprint", "copies").rows())
    is_right = recognised.replace_strict(sets, default=None) == uncropped["origin_set"]
    # Half of the sets of duplicates against the other half, among which nothing should be recognised.
    is_first_half = pl.col("copies") < "8"
    strangers = originals.filter(is_first_half)["fingerprint"], originals.filter(~is_first_half)["fingerprint"]
    return {
        "found_by_fingerprint": is_right.fill_null(False).mean(),
        "wrongly_found_by_fingerprint": match_fingerprints(*strangers).count(),
    }


def _make_duplicate(file, kind, rng):
    """Return a JPEG of the image in `file`, changed as `kind` says, then resized and compressed at random."""
    image = Image.fromarray(decode(file.read_bytes()))
    if kind.startswith("cropped"):
        left, top, right, bottom = _margins(kind, rng) * np.tile(image.size, 2)
        image = image.crop((round(left), round(top), round(image.width - right), round(image.height - bottom)))
    if kind == "padded":
        image = _letterbox(image, int(rng.choice(BAR_LEVELS)))
    if kind == "turned" or (kind.startswith("cropped") and rng.random() < 0.5):
        image = image.transpose(int(rng.choice(list(Image.Transpose))))
    scale = rng.choice(SCALES)
    resampling = rng.choice(list(Image.Resampling))
    saved = io.BytesIO()
    image = image.resize([max(1, round(side * scale)) for side in image.size], int(resampling))
    image.save(saved, "JPEG", quality=int(rng.choice(JPEG_QUALITIES)))
    return saved.getvalue()


def _letterbox(image, level):
    """Pad an image with the grey `level` to a square, or to 4:3 if it is nearly square."""
    side = max(image.size)
    size = (side, side) if min(image.size) < 0.9 * side else (side * 4 // 3, side)
    return ImageOps.pad(image.convert("RGB"), size, color=(level,) * 3)


def _margins(kind, rng):
    """Return the shares to cut off at the left, top, right and bottom."""
    if kind == "cropped_at_each_edge":
        return rng.uniform(0, 0.1, 4)
    # Up to a tenth of the width and of the height, often all of it, at one edge or shared unevenly between two.
    totals = np.minimum(rng.uniform(0, 0.15, 2), 0.1)
    at_start = rng.uniform(-0.5, 1.5, 2).clip(0, 1)
    return np.concatenate([totals * at_start, totals * (1 - at_start)])
