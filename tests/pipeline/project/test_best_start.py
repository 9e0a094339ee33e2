"""`add` gives a dataset's first real data the best start for its kind of image."""

import difflib
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from threatscope import Project
from threatscope.config.datasets import Ingest
from threatscope.config.params import Params, load_params
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.kinds import recognise_kind_of_files
from threatscope.datasets.sample.folders import SAMPLES, write_sample
from threatscope.datasets.sample.marker import MARKER
from threatscope.pipeline.project.best_start import BEST_START
from threatscope.pipeline.project.create import create
from threatscope.pipeline.project.dataset_entry import params_with_dataset

from builders import write
from projects import command, editing

ROOT = Path(__file__).parents[3]
TEMPLATE = (ROOT / "params.yaml").read_text()
PRETRAINED = {"network": "yolov8", "size": "n", "backbone": "resnet18.a1_in1k", "image_size": 320}


@pytest.fixture
def pretrained(monkeypatch):
    """Every kind's best start has a backbone, whatever the table says today."""
    for kind in BEST_START:
        monkeypatch.setitem(BEST_START, kind, PRETRAINED)


@pytest.fixture(scope="module")
def deliveries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deliveries")
    for kind in SAMPLES:
        write_sample(kind, folder / kind, 12, seed=1)
        (folder / kind / MARKER).unlink()
    return folder


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return create(tmp_path_factory.mktemp("best") / "sample", 50, ["photos"])


@pytest.fixture
def project(sample, tmp_path, monkeypatch):
    project = ProjectPaths(shutil.copytree(sample.root, tmp_path / "project", symlinks=True))
    monkeypatch.chdir(project.root)
    return project


def edit(folder, text, dataset, kind):
    """Return the text of params.yaml after a first delivery, its models, and the best of them."""
    (folder / "params.yaml").write_text(text)
    edited = params_with_dataset(ProjectPaths(folder), dataset, Ingest(), dataset in SAMPLES, kind)
    return edited.content.decode(), Params.parse(YAML(typ="safe").load(edited.content), "").models, edited.best_model


@pytest.mark.parametrize("kind", SAMPLES)
def test_the_kind_is_recognised_from_files_and_damaged_ones_are_passed_over(deliveries, tmp_path, kind):
    damaged = list(write(tmp_path, {f"{number}.jpg": b"no image" for number in range(40)}).iterdir())
    assert recognise_kind_of_files([*damaged, *(deliveries / kind).rglob("*.jpg")]) == kind
    assert recognise_kind_of_files(damaged) is None


@pytest.mark.parametrize("kind", BEST_START)
def test_each_sample_dataset_gets_what_the_table_says_and_keeps_its_papers_model(tmp_path, kind):
    _, models, best = edit(tmp_path, TEMPLATE, kind, kind)
    train = models[best.name].train
    assert (train.dataset, train.recipe) == (kind, "tuned")
    assert train.model_dump(include=set(BEST_START[kind]), exclude_unset=True) == BEST_START[kind]
    assert [models[name].train.network for name in ("gema", "fer", "eod")] == ["gema", "fer", "eod"]


def test_the_manual_shows_the_table():
    rows = re.findall(r"^\| `(\w+)` \| `(\{.*\})` \|", (ROOT / "docs" / "training.md").read_text(), re.MULTILINE)
    assert {kind: YAML(typ="safe").load(settings) for kind, settings in rows} == BEST_START


def test_the_new_entry_has_its_neighbours_budgets_and_gate_but_not_its_data_or_rate(tmp_path, pretrained):
    document = YAML(typ="safe").load(TEMPLATE)
    fer = document["models"]["fer"]
    fer["train"] |= {"recipe": "paper", "steps": 70, "seed": 3}
    fer |= {"package": {"alarm": {"pfa": 0.01}}, "gate": {"floors": {"pd": 0.9}}}
    before = Params.parse(document, "").models["fer"]
    _, models, _ = edit(tmp_path, json.dumps(document), "body", "body")
    assert list(models) == ["gema", "fer", "body-best", "eod"]
    assert models["fer"] == before
    new = models["body-best"]
    assert (new.package.alarm.pfa, new.gate.floors.pd, new.train.steps, new.train.seed) == (0.01, 0.9, 70, 3)
    assert (new.train.data, new.train.pixels, new.train.lr, new.train.recipe) == ("split", "original", None, "tuned")


@pytest.mark.parametrize(("dataset", "follows"), [("xray", "  # Ours\n  fer:"), ("new", "# Servers\ntracking:")])
def test_the_entry_is_one_block_and_comments_stay_with_their_keys(tmp_path, pretrained, dataset, follows):
    text = TEMPLATE.replace("  fer:", "  # Ours\n  fer:").replace("\ntracking:", "\n# Servers\ntracking:")
    without, _, _ = edit(tmp_path, text, dataset, None)
    with_entry, _, _ = edit(tmp_path, text, dataset, "photos")
    changes = difflib.SequenceMatcher(None, without.splitlines(), with_entry.splitlines(), False).get_opcodes()
    assert [change[0] for change in changes] == ["equal", "insert", "equal"]
    before, entry = with_entry.split(f"\n  {dataset}-best:\n")
    assert before.endswith("downloads the pretrained weights resnet18.a1_in1k.")
    assert follows in entry


def test_a_project_with_no_model_gets_one(tmp_path, pretrained):
    text = "datasets: {}\nmodels: {} # None yet\n\ntracking: {}\n"
    edited, models, _ = edit(tmp_path, text, "lane", "xray")
    assert list(models) == ["lane-best"]
    assert "# None yet" in edited


def test_a_papers_model_that_is_the_best_start_gets_no_second_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(BEST_START, "xray", {"network": "gema", "size": "n", "image_size": 512})
    _, models, best = edit(tmp_path, TEMPLATE, "xray", "xray")
    assert (list(models), best) == (["gema", "fer", "eod"], ("gema", "xray", False, None))
    assert models["gema"].train.image_size == 512
    # An entry that the user has taken off the sample's recipe is theirs.
    _, models, _ = edit(tmp_path, TEMPLATE.replace("recipe: quick", "recipe: tuned"), "xray", "xray")
    assert (len(models), models["gema"].train.image_size) == (3, None)


def test_the_users_own_kind_overrules_the_pixels(tmp_path):
    text = TEMPLATE.replace("network: fer", "network: fer\n      kind: body")
    assert edit(tmp_path, text, "body", "photos")[2].kind == "body"


def test_the_name_is_not_that_of_another_model_or_of_an_old_record(tmp_path, pretrained):
    (tmp_path / "releases" / "xray-best-2").mkdir(parents=True)
    _, models, best = edit(tmp_path, TEMPLATE.replace("  eod:", "  Xray-Best:"), "xray", "xray")
    assert (best.name, models["Xray-Best"].train.network) == ("xray-best-3", "eod")


def test_only_the_first_delivery_brings_the_entry_and_add_says_so(project, deliveries, pretrained, cli):
    said = cli("add", "photos", deliveries / "photos").out
    assert "photos-best: a new model in params.yaml, with the best start that we know for photos." in said
    assert "will download the pretrained weights resnet18.a1_in1k." in said
    assert "dvc repro, which trains eod and photos-best." in said
    assert said.endswith("threatscope promote photos-best\n")

    with editing(project) as params:
        del params["models"]["photos-best"]
    later = json.loads(cli("add", "photos", deliveries / "xray", "--json").out)
    assert (later["images"], later["models"], later["best_model"]) == (12, ["eod"], None)


def test_a_new_dataset_gets_a_model_by_its_pixels_unless_the_user_declines(project, deliveries, pretrained):
    added = Project(project).add("lane", deliveries / "xray")
    assert (added.kind, added.best_model, added.download) == ("xray", "lane-best", "resnet18.a1_in1k")
    assert not Project(project).add("gate", deliveries / "xray", best_start=False).has_model
    assert list(load_params(project.params).models) == ["eod", "lane-best"]


def test_add_imports_no_torch():
    script = "import sys, threatscope.api.deliveries; sys.exit('torch' in sys.modules)"
    command(ROOT, sys.executable, "-c", script)
