"""A project that version 0.1.0 made and promoted goes on working, before and after `upgrade`.

0.1.0-project-files.txz completes 0.1.0.tar.xz with what that version's `init` and data stages wrote for the same
settings: the raw images, the ledger, dvc.lock and the copied files. Neither archive is ever made again.
"""

import json
import sys
import tarfile
from pathlib import Path

import mlflow
import pytest

from threatscope import Project
from threatscope.config.params import read_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.core.files import read_json
from threatscope.datasets.dataset import Dataset

from projects import command, editing

RUN_FLOWS = """
import sys
sys.path.insert(0, "flows")
import drift, pipeline, retrain, study
assert retrain.APPROVAL_SECONDS == 3600
pipeline.validate()
drift.drift(model="gema", sources=["data/raw/xray/images"])
retrain.retrain()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "project"
    for name in ("0.1.0.tar.xz", "0.1.0-project-files.txz"):
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(root, filter="data")
    command(root, "git", "init", "--quiet")
    monkeypatch.chdir(root)
    return ProjectPaths(root)


def splits_of(project):
    return dict(Dataset.load(project.derived("xray", "split")).images["name", "split"].rows())


def assert_champion_is_what_it_was(project, cli):
    expected = read_json(project.root / "expected.json")
    images = [scan["source"] for scan in expected["scans"]]
    decisions = [scan["decision"] for scan in expected["scans"]]
    lines = cli("scan", "gema", *images, "--json").out.splitlines()
    assert [json.loads(line)["decision"] for line in lines] == decisions

    mlflow.set_tracking_uri(f"sqlite:///{project.database}")
    try:
        results = mlflow.pyfunc.load_model("models:/gema@champion").predict(
            [Path(name).read_bytes() for name in images]
        )
    finally:
        mlflow.set_tracking_uri(None)
    assert [result["decision"] for result in results] == decisions

    history = json.loads(cli("history", "gema", "--json").out)
    assert history["champion"] == expected["history"]["champion"]
    assert len(history["entries"]) == len(expected["history"]["entries"])
    for entry, stored in zip(history["entries"], expected["history"]["entries"], strict=True):
        assert entry.items() >= stored.items()


def test_it_keeps_its_champion_record_and_splits_and_runs_its_pipeline_and_flows(project, cli, tmp_path):
    splits = splits_of(project)
    assert_champion_is_what_it_was(project, cli)
    retrain = project.root / "flows" / "retrain.py"
    retrain.write_text(retrain.read_text().replace("23 * 3600", "3600"))

    upgraded = cli("upgrade")
    assert upgraded.status == 0
    assert "flows/retrain.py: upgraded, with your edits." in upgraded.out
    assert "releases/gema: holds the record's 5 entries." in upgraded.out
    assert cli("upgrade").out == "The project is up to date.\n"

    Project.open().configure({"models.gema.train.steps": 2, "models.gema.package.runtime": "torch"})
    command(project.root, "dvc", "repro")
    flows = command(project.root, sys.executable, "-c", RUN_FLOWS, PREFECT_HOME=str(tmp_path / "prefect"))
    assert "Nothing was trained." in flows.said

    assert Project.open().status().models["gema"]["versions"] == [1, 2, 3]
    assert splits_of(project) == splits
    assert_champion_is_what_it_was(project, cli)


def test_the_stored_project_of_this_release_gains_only_the_stages_new_dependencies(tmp_path):
    with tarfile.open(Path(__file__).with_name("0.2.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert str(Project.open(tmp_path).upgrade()).startswith("dvc.yaml: upgraded")
    assert read_yaml(tmp_path / "dvc.yaml") == read_yaml(Path(__file__).parents[2] / "dvc.yaml")
    assert str(Project.open(tmp_path).upgrade()) == "The project is up to date."


def test_a_tuned_eod_stays_the_network_that_it_was(project, cli):
    with editing(project) as params:
        model = params["models"].pop("gema")
        for name, train in {
            "implied": {"network": "eod"},
            "chosen": {"network": "eod", "switches": {"bottleneck_share": 0.5}},
            "paper": {"network": "eod", "recipe": "paper"},
        }.items():
            params["models"][name] = model | {"train": model["train"] | train}
    refused = cli("stage", "prepare")
    assert refused.status == 1
    assert "threatscope upgrade" in refused.err

    opened = Project.open()
    assert opened.upgrade().settings == {"models.implied.train.switches.bottleneck_share": 0.6}
    assert [
        opened.params.models[name].train.architecture.bottleneck_share for name in ("implied", "chosen", "paper")
    ] == [0.6, 0.5, 0.4]

    # In an upgraded project, the name alone means the paper's network.
    opened.configure({"models.implied.train.switches": {}})
    assert opened.upgrade().settings == {}
    assert cli("stage", "prepare").status == 0
