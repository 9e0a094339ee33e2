"""A bundle of format 1, which has no checks on its images."""

import json
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from threatscope.runtime.bundle import Bundle

from projects import command


def test_it_says_once_that_it_has_no_checks_and_a_copy_keeps_its_hash(tmp_path):
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    released = Bundle.load(next(tmp_path.glob("mlruns/**/bundle.json")).parent)
    assert released.manifest.format == 1
    assert released.save(tmp_path / "copy").sha256 == released.sha256

    Image.fromarray(np.full((96, 96, 3), 255, np.uint8)).save(tmp_path / "white.png")
    done = command(tmp_path, "threatscope", "scan", "./copy", "white.png", "data/raw/xray/images", "--json")
    assert [json.loads(line)["reasons"] for line in done.stdout.splitlines()] == [[]] * 6
    assert done.stderr.count("has no checks") == done.stderr.count("dvc repro") == 1
