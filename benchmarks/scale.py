"""Runs the data stages on 5,000 and 50,000 generated images. Time should grow linearly, in under 2 GB of memory."""

import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import polars as pl
from ruamel.yaml import YAML

from benchmarks.timing import time_command, write_generated_set
from threatscope.datasets.splitting.duplicates.dedup import find_duplicates
from threatscope.datasets.splitting.duplicates.fingerprint import fingerprints, match_fingerprints
from threatscope.io.images import THUMBNAIL
from threatscope.pipeline.project.create import copy_template

MOST_GROWTH = 12  # Times the seconds, for 10 times the images.
MOST_GB = 2
STAGES = ("ingest", "validate", "split", "balance", "bootstrap", "denoise", "report")


def run():
    """Return each stage's seconds and peak GB at both sizes, and the factor by which its time grows."""
    sizes = {count: _stages(count) for count in (5_000, 50_000)}
    small, large = sizes.values()
    growth = {stage: round(large[stage]["seconds"] / small[stage]["seconds"], 1) for stage in STAGES}
    search = {count: search_seconds(count) for count in sizes}
    growth["search"] = round(sum(search[50_000].values()) / sum(search[5_000].values()), 1)
    peak = max(stage["gb"] for stage in large.values())
    return {
        "met": max(growth.values()) <= MOST_GROWTH and peak < MOST_GB,
        "growth": growth,
        "peak_gb": peak,
        "sizes": sizes,
        "search": search,
    }


def search_seconds(count):
    """Return the CPU seconds to find the duplicates among `count` thumbnails, and to recognise all by fingerprint.

    A tenth of the thumbnails are mirrored crops of others.
    """
    rng = np.random.default_rng(0)
    size = (THUMBNAIL, THUMBNAIL)
    pictures = [cv2.resize(rng.integers(0, 256, (12, 12), np.uint8), size) for _ in range(count - count // 10)]
    duplicates = [
        cv2.resize(picture[3:, -3::-1], size, interpolation=cv2.INTER_CUBIC) for picture in pictures[: count // 10]
    ]
    thumbnails = np.array(pictures + duplicates)
    images = pl.DataFrame(
        {"name": [f"{number:06}.jpg" for number in range(count)], "sha256": [rng.bytes(32).hex() for _ in range(count)]}
    )
    started = time.process_time()
    images, _ = find_duplicates(images, thumbnails, {}, False, "set")
    searched = time.process_time() - started
    assert images["copies"].n_unique() <= len(pictures) + 0.1 * len(duplicates), "the search has missed duplicates"

    resaved = fingerprints(thumbnails ^ rng.integers(0, 4, thumbnails.shape, np.uint8))
    started = time.process_time()
    assert not match_fingerprints(resaved, images["fingerprint"]).has_nulls()
    return {"copy search": round(searched, 2), "fingerprint search": round(time.process_time() - started, 3)}


def _stages(count):
    """Return each data stage's seconds and peak GB, on a new dataset of `count` generated images."""
    with tempfile.TemporaryDirectory() as scratch:
        project = copy_template(Path(scratch))
        steps = {"balance": {"enabled": True}, "bootstrap": {"alpha": 4}, "denoise": {"wiener": 5}}
        YAML().dump(
            {"datasets": {"set": {"ingest": {}, "validate": {}, "split": {}} | steps}, "models": {}, "tracking": {}},
            project.params,
        )
        write_generated_set(project.raw("set"), count)
        return {
            stage: dict(
                zip(("seconds", "gb"), time_command(project.root, "threatscope", "stage", stage, "set"), strict=True)
            )
            for stage in STAGES
        }
