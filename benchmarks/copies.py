"""Copies planted in each real set: how many are found, and which other images are joined."""

import io
import shutil
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

from benchmarks.timing import real_data
from threatscope.config.datasets import Ingest
from threatscope.data.ingest import ingest
from threatscope.io.images import decode

LEAST_FOUND, MOST_JOINED = 0.99, 0.001
PLANTED = 500
SCALES, QUALITIES = (0.25, 0.4, 0.5, 0.75, 1.0, 1.0, 1.3), (30, 50, 75, 90)
# Pairs of the sets' own files that differ in their bytes, but show one picture when viewed side by side.
# This list is model-labelled.
TRUE_COPIES = {
    ("027312", "034885"), ("026148", "035246"), ("037476", "039961"),
    ("img_hod_003370", "img_hod_003372"), ("img_hod_001559", "img_hod_001712"), ("img_hod_001565", "img_hod_001762"),
}  # fmt: skip


def run():
    sets = {name: _planted_in(real_data() / name) for name in ("xray", "body", "photos")}
    met = all(own["found"] >= LEAST_FOUND and own["wrongly_joined"] < MOST_JOINED for own in sets.values())
    return {"met": met, "sets": sets}


def _planted_in(source):
    rng, files = np.random.default_rng(2027), sorted(source.rglob("*.jpg"))
    with tempfile.TemporaryDirectory() as scratch:
        for file in files:
            shutil.copyfile(file, Path(scratch) / file.name)
        origins = {file.name: file.name for file in files}
        for number, place in enumerate(rng.choice(len(files), PLANTED, replace=False)):
            origins[f"planted-{number}.jpg"] = files[place].name
            (Path(scratch) / f"planted-{number}.jpg").write_bytes(_copy_of(files[place], rng))
        images = ingest(Path(scratch), Ingest(), "set").images
    own = images.select(origin="name", picture="sha256", own_set="copies")
    images = images.with_columns(origin=pl.col("name").replace(origins)).join(own, "origin")
    planted = images.filter(pl.col("name") != pl.col("origin"))
    sets = images.unique(["copies", "picture"]).group_by("copies").agg("origin").filter(pl.col("origin").list.len() > 1)
    joined = sorted(
        tuple(sorted(name.partition("_jpg")[0].removesuffix(".jpg") for name in names)) for names in sets["origin"]
    )
    wrong = [names for names in joined if names not in TRUE_COPIES]
    return {
        "found": (planted["copies"] == planted["own_set"]).mean(),
        "wrongly_joined": sum(map(len, wrong)) / len(files),
        "true_copies_joined": len(joined) - len(wrong),
        "others_joined": wrong,
    }


def _copy_of(file, rng):
    image, scale, saved = Image.fromarray(decode(file.read_bytes())), rng.choice(SCALES), io.BytesIO()
    resampling = rng.choice(list(Image.Resampling))
    image = image.resize([max(1, round(side * scale)) for side in image.size], int(resampling))
    image.save(saved, "JPEG", quality=int(rng.choice(QUALITIES)))
    return saved.getvalue()
