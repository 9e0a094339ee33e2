"""The full sample, and a million rows."""

import json

import numpy as np
import polars as pl
import pytest

from threatscope.config.datasets import Split, Validate
from threatscope.core.files import read_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.splitting.ledger import LEDGER
from threatscope.datasets.splitting.split import split
from threatscope.datasets.validation.checks import validate, validate_derived
from threatscope.pipeline.dvc import dvc_command
from threatscope.pipeline.project.create import create

from builders import in_memory
from projects import command

pytestmark = pytest.mark.long


def test_the_samples_models_learn_and_pass_their_default_gates(tmp_path):
    project = create(tmp_path)
    command(tmp_path, *dvc_command("repro"))
    for name in ("gema", "fer", "eod"):
        assert read_json(project.model(name).report / "metrics.json")["map50"] >= 0.6
        assert json.loads(command(tmp_path, "threatscope", "promote", name, "--json").stdout)["verdict"] == "pass"


def test_the_tables_and_the_split_take_a_million_images(tmp_path):
    count = 1_059_231
    template = in_memory([{"name": "0"}], [("0", "gun", 0, 0, 9, 9)])
    digits = np.random.default_rng(0).bytes(32 * count).hex()
    names, hashes = (
        pl.int_range(count).cast(pl.String),
        pl.Series([digits[at : at + 64] for at in range(0, 64 * count, 64)]),
    )
    images = template.images[[0] * count].with_columns(name=names, sha256=hashes, copies=hashes.str.head(16))
    Dataset(
        template.info,
        images,
        template.boxes[[0] * 8929].with_columns(image=pl.int_range(8929).cast(pl.String)),
        template.findings,
    ).save(tmp_path)
    dataset, ledger = split(validate(Dataset.load(tmp_path), Validate())[0], Split(), LEDGER.to_frame())
    assert validate_derived(dataset)[0].list_findings() == []
    assert len(dataset.in_split("test").images) == pytest.approx(0.15 * count, abs=1)
    assert len(dataset.in_split("test").boxes) == pytest.approx(0.15 * 8929, abs=1)
    assert split(Dataset.load(tmp_path), Split(seed=1), ledger)[0].images.equals(dataset.images)
