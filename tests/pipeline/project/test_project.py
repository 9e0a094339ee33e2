import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from threatscope.config.params import load_params
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.sample.folders import SAMPLES
from threatscope.pipeline.project.create import create
from threatscope.release.registry import store_identity

from builders import column, voc, write
from projects import command, run_stages

HEADER = "filename,class,xmin,ymin,xmax,ymax,person\n"


def scans(folder, people):
    files = {f"{person}-{n}.jpg": 10 * person + n for person in people for n in range(3)}
    return write(
        folder,
        files
        | {
            "boxes.csv": HEADER
            + "".join(f"{name},HUMAN,0,0,90,70,{name[0]}\n{name},GA,9,9,30,30,{name[0]}\n" for name in files)
        },
    )


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = create(tmp_path / "project", 50)
    monkeypatch.chdir(project.root)
    return project


def test_add_replaces_the_sample_then_extends_the_data(project, tmp_path, cli):
    def split():
        run_stages(project, "body", "ingest", "validate", "split")
        return Dataset.load(project.derived("body", "split"))

    split()
    first = scans(tmp_path / "first", range(8))
    assert cli("add", "body", first, "--context", "human").status == 0
    params, before = load_params(project.params), split()
    assert (
        params.models["fer"].train.recipe,
        params.models["fer"].train.epochs,
        params.models["gema"].train.recipe,
    ) == ("tuned", None, "quick")
    assert (len(before.images), before.info.synthetic, before.info.context) == (24, False, ["HUMAN"])
    assert "# A baseline or an ablation is one more entry." in project.params.read_text()
    assert "these very files" in cli("add", "body", first).out

    later = write(
        tmp_path / "later", {"x.jpg": 500, "x.xml": voc(("axe", 1, 1, 30, 30), ("ga", 40, 1, 70, 30)), "y.jpg": 501}
    )
    side = write(tmp_path, {"who.csv": "image,person\nx,3\ny,9"}) / "who.csv"
    assert "would also apply" in cli("add", "body", later, "--table", side, "--rename", "ga=knife").err
    assert "no column 'person'" in cli("add", "body", later).err
    assert cli("add", "body", later, "--table", side, "--unlabelled", "clean").status == 0
    after = split()
    assert after.info.classes == [*before.info.classes, "axe"]
    assert column(before, "split").items() < column(after, "split").items()
    assert column(after, "split")["added-002/x.jpg"] == column(before, "split")["3-0.jpg"]
    assert after.images["set_aside"].null_count() == 26
    assert load_params(project.params).datasets["body"].ingest.unlabelled == "set-aside"


def test_an_inbox_that_has_grown_takes_its_own_place_but_no_label_is_lost(project, tmp_path, cli):
    def deliveries():
        return sorted(path.parent.name for path in project.raw("body").rglob("boxes.csv"))

    for people in (range(4), range(6)):
        assert cli("add", "body", scans(tmp_path / "inbox", people)).status == 0
    assert (deliveries(), len(list(project.raw("body").glob("*.jpg")))) == (["body"], 18)
    # The table now labels only the new images.
    assert cli("add", "body", scans(tmp_path / "inbox", [7])).status == 0
    assert deliveries() == ["added-002", "body"]
    assert cli("add", "body", write(tmp_path / "inbox", {"late.jpg": 999})).status == 0
    assert deliveries() == ["added-002", "body"]
    run_stages(project, "body", "ingest")
    assert len(Dataset.load(project.derived("body", "ingest")).in_use().images) == 21


def test_a_refused_add_changes_nothing_and_a_new_name_gets_an_entry(project, tmp_path, cli):
    source, params = scans(tmp_path / "scans", [1]), project.params.read_text()
    write(project.raw("photos"), {"mine.jpg": 1})
    for arguments in (
        ["xray", source, "--group", "subject"],
        ["xray", source, "--context", "cat"],
        ["a b", source],
        ["photos", source],
        ["xray", project.root],
    ):
        assert cli("add", *arguments).status in (1, 2)
    assert project.params.read_text() == params
    assert (project.raw("xray") / "SYNTHETIC.md").exists()
    assert (project.raw("photos") / "mine.jpg").exists()
    assert "No model trains on it yet" in cli("add", "gate-2", source, "--no-best-start").out
    assert load_params(project.params).datasets["gate-2"].ingest.classes == ["GA", "HUMAN"]
    assert project.raw("gate-2.dvc").exists()
    assert cli("init", project.root).status == 1


def test_a_later_rename_cannot_change_what_a_star_has_covered(project, tmp_path, cli):
    assert cli("add", "body", scans(tmp_path / "a", range(4)), "--context", "HUMAN", "--rename", "*=object").status == 0
    later = scans(tmp_path / "b", [5])
    assert "rename of ga would also apply" in cli("add", "body", later, "--rename", "ga=gun").err
    (later / "boxes.csv").write_text((later / "boxes.csv").read_text().replace("GA", "KK"))
    assert "New classes: knife." in cli("add", "body", later, "--rename", "KK=knife").out


def test_ctrl_c_between_the_moves_of_add_loses_nothing(project, tmp_path, cli, monkeypatch):
    def rename(path, target):
        real(path, target)
        signal.raise_signal(signal.SIGINT)

    assert cli("add", "body", scans(tmp_path / "inbox", range(4))).status == 0
    real = Path.rename
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        assert cli("add", "body", scans(tmp_path / "inbox", range(6))).status == 130
    assert cli("sample").status == 0
    assert len(list(project.raw("body").glob("*.jpg"))) == 12
    assert cli("add", "body", tmp_path / "inbox").status == 0
    assert "nfiles: 19" in project.raw("body.dvc").read_text()


def test_an_interrupted_init_can_be_run_again(tmp_path, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(SAMPLES, "body", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        assert cli("init", tmp_path, "--images", 50).status == 130
    assert cli("init", tmp_path, "--images", 50).status == 0
    assert sorted(path.stem for path in tmp_path.glob("data/raw/*.dvc")) == ["body", "photos", "xray"]


def test_the_store_is_forgotten_when_it_is_another_or_gone(project):
    uri = f"sqlite:///{project.root}/mlflow.db"
    for exists, other, identity, kept in (
        (True, uri, "1", True),
        (True, uri, "2", False),
        (True, "http://127.0.0.1:1", "", False),
        (False, uri, "", False),
    ):
        (project.root / "mlflow.db").touch() if exists else (project.root / "mlflow.db").unlink()
        store_identity.write_store_identity(project, uri, "1")
        store_identity.forget_other_store(project, other, identity)
        assert store_identity.store_identity_file(project).exists() == kept


@pytest.mark.parametrize("stage", ["ingest", "split", "report"])
def test_a_data_stage_loads_no_heavy_library(stage):
    script = (
        f"import sys, threatscope.pipeline.stages.{stage}; "
        "print(*(getattr(module, '__file__', '') for module in list(sys.modules.values())), sep='\\n')"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines())
    assert not [
        path
        for path in loaded
        for name in ("torch", "ultralytics", "mlflow", "prefect")
        if f"{os.sep}{name}{os.sep}" in path
    ]


def test_help_loads_no_heavy_library(tmp_path):
    said = command(tmp_path, "threatscope", "--help", PYTHONPROFILEIMPORTTIME="1").said
    assert "promote" in said
    assert not {line.rpartition("|")[2].strip() for line in said.splitlines()} & {
        "torch",
        "mlflow",
        "prefect",
        "numpy",
        "polars",
        "dvc",
    }
