"""`evaluate MODEL PATH`, against the `evaluate` stage's own figures on the same images."""

import json

import polars as pl
import pytest

from threatscope.core.files import read_json
from threatscope.datasets.dataset import CORNERS, Dataset

from builders import write


@pytest.fixture
def evaluate(trained, tmp_path, monkeypatch, cli):
    """Runs the command outside any project, on the trained model's test images with their classes `renamed`."""
    monkeypatch.chdir(tmp_path)
    test = Dataset.load(trained.derived("xray", "split")).in_split("test")
    write(tmp_path / "scans", {name: (trained.raw("xray") / name).read_bytes() for name in test.images["name"]})
    images = test.images.with_row_index().select(
        image="name",
        bag=pl.col("index") // 2,
        scanner=pl.when(pl.col("index") < 10).then(pl.lit("A")).otherwise(pl.lit("B")),
    )
    rows = images.join(test.boxes.select("image", "class", *CORNERS), "image", how="left")
    rows = rows.rename(dict(zip(CORNERS, ["xmin", "ymin", "xmax", "ymax"], strict=True)))

    def run(*options, **renamed):
        rows.with_columns(pl.col("class").replace(renamed)).write_csv(tmp_path / "scans" / "boxes.csv")
        return cli("evaluate", trained.model("gema").bundle, "scans", "--resamples", 200, *options)

    return run


def headlines(figures):
    return [figures[key] for key in ("images", "map50", "map50_95", "pd", "pfa")]


@pytest.fixture
def stored(trained):
    return read_json(trained.model("gema").report / "metrics.json")


def test_it_gives_the_figures_of_the_stage_whatever_the_case_of_a_class(evaluate, stored):
    figures = json.loads(evaluate("--json", gun="GUN").out)
    assert headlines(figures) == pytest.approx(headlines(stored), abs=1e-3)
    assert figures.keys() == stored.keys() - {"mask_map50", "mask_map50_95"}


def test_it_counts_by_unit_and_by_slice(evaluate, stored):
    options = ["--unit", "bag", "--slice", "scanner"]
    figures = json.loads(evaluate(*options, "--json").out)
    alarm = figures["decisions"][0]
    assert alarm["pd_units"]["of"] + alarm["pfa"]["of"] == (stored["images"] + 1) // 2
    assert {part["name"]: part["images"] for part in figures["slices"]}["scanner=a"] == 10
    assert "Pfa by bag at alarm" in evaluate(*options).out


def test_a_class_of_another_name_is_refused_until_the_user_says_what_it_is(evaluate, stored):
    refused = evaluate(gun="pistol")
    assert (refused.status, "--rename 'pistol=gun'" in refused.err) == (2, True)
    same = json.loads(evaluate("--rename", "pistol=gun", "--json", gun="pistol").out)
    assert same["map50"] == pytest.approx(stored["map50"], abs=1e-3)
    new = json.loads(evaluate("--rename", "pistol=pistol", "--json", gun="pistol").out)
    assert {part["name"]: part["map50"] for part in new["classes"]}["pistol"] == 0
    assert new["pd"] == stored["pd"]
    assert any("does not know pistol" in note for note in new["notes"])


def test_it_says_how_many_images_the_model_has_seen(evaluate, trained, tmp_path):
    assert "flatter" not in evaluate().out
    name = Dataset.load(trained.derived("xray", "split")).in_split("train").images["name"][0]
    write(tmp_path / "scans", {"other-name.jpg": (trained.raw("xray") / name).read_bytes()})
    assert "trained or tuned on 1 of the" in evaluate("--unlabelled", "clean").out


def test_what_is_not_scored_is_refused_or_named(evaluate, tmp_path, stored):
    assert "are a model's" in evaluate("--labels", "model").err
    assert "has no test split" in evaluate("--split", "test").err
    write(tmp_path / "scans", {"nobody-looked.jpg": 1})
    next((tmp_path / "scans" / "images").iterdir()).write_bytes(b"broken")
    assert "--set-aside corrupt-image" in evaluate().err
    figures = json.loads(evaluate("--set-aside", "corrupt-image", "--json").out)
    assert figures["images"] == stored["images"] - 1
    assert "Images left out: 1 (corrupt-image), 1 (unlabelled)." in figures["notes"]
