import json
import shutil

import pytest
from mlflow import MlflowClient

from threatscope.core.files import read_json
from threatscope.evaluation.throughput import format_rate
from threatscope.pipeline.dvc import dvc_command
from threatscope.pipeline.studies.tables import TABLES

from projects import DATA_STAGES, command, editing, run_stages, small_project, whole_project


def children(project, parent):
    client = MlflowClient(f"sqlite:///{project.root}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("threatscope").experiment_id])
    (parent_id,) = [run.info.run_id for run in runs if run.info.run_name == parent]
    assert client.search_registered_models() == [], "studies move no alias"
    return [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent_id]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = small_project(tmp_path_factory.mktemp("study"), network="yolov8")
    run_stages(project, "xray", "prepare", *DATA_STAGES)
    command(project.root, *dvc_command("commit", "--force", "prepare", *DATA_STAGES))
    return project


def test_a_grid_is_cached_grouped_and_summed_up(project, cli, monkeypatch):
    monkeypatch.chdir(project.root)
    study = ["study", "heads", "--model", "gema", "--vary", "switches.head_convs=0,1", "--seeds", 1]
    rows = json.loads(cli(*study, "--json").out)
    assert [(row["name"], row["steps"]) for row in rows] == [("0", 2), ("1", 2)]
    assert rows[1]["parameters"] - rows[0]["parameters"] == 6 * (64 * 64 * 9 + 128)
    assert [entry["variant"] for row in rows for entry in row["throughput"]] == ["torch", "torch"]
    assert (project.study("heads") / "results.png").stat().st_size > 5000
    again = command(project.root, "threatscope", *study)
    assert "Running stage" not in again.said
    assert "The images are synthetic" in again.stdout
    assert len(children(project, "study heads")) == 2
    assert "train.lerning is not a setting" in cli("study", "odd", "--model", "gema", "--vary", "lerning=1,2").err


@pytest.mark.long
def test_a_study_times_the_served_variant_and_its_timings_stay_out_of_the_metrics(project, cli, monkeypatch, request):
    monkeypatch.chdir(project.root)
    original = project.params.read_bytes()
    request.addfinalizer(lambda: project.params.write_bytes(original))
    with editing(project) as params:
        params["models"]["gema"]["package"]["runtime"] = "int8"
    (row,) = json.loads(
        cli("study", "served", "--model", "gema", "--vary", "network=yolov8", "--seeds", 1, "--json").out
    )
    (entry,) = row["throughput"]
    trial = project.trial("served/yolov8-seed0")
    tried = [variant["variant"].partition(",")[0] for variant in read_json(trial.bundle / "variants.json")]
    assert tried[:2] == ["torch", "int8"]
    assert entry["variant"] == tried[-1]
    rate = format_rate(entry["images_per_second"])
    assert f"| {rate} ({entry['variant']}) |" in (project.study("served") / "results.md").read_text()
    assert f"<b>{rate}</b> images a second" in (trial.report / "report.html").read_text()
    assert "throughput" not in read_json(trial.report / "metrics.json")

    plot = project.root / "served.png"
    compared = json.loads(cli("compare", trial.bundle, trial.bundle, "--resamples", 200, "--plot", plot, "--json").out)
    assert [speed["hardware"] for speed in compared["throughput"].values()] == [entry["hardware"]] * 2
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_rows_that_would_share_one_run_are_refused(project, cli, monkeypatch):
    monkeypatch.chdir(project.root)
    refusal = cli("study", "starts", "--model", "gema", "--vary", "weights=old/best.pt,old_best.pt")
    assert "The rows old/best.pt and old_best.pt would share one run" in refusal.err


def test_a_search_prunes_continues_and_never_sees_test_data(project, trained, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(project.root)
    monkeypatch.setattr("threatscope.pipeline.studies.search.UNPRUNED_TRIALS", 1)
    # From weights that are good already, so that a large learning rate is soon seen to do harm.
    # They have learnt from this project's validation images, so they come without the list that would say so.
    parent = shutil.copytree(trained.model("gema").bundle, tmp_path / "parent")
    start = ["network=gema-seg", "switches.gelan=neck", f"weights={parent}", "epochs=2"]
    search = [
        "search",
        "gema",
        "--vary",
        "lr=0.000001..0.5",
        *(f"--set={change}" for change in start),
        "--json",
        "--trials",
    ]
    first, result = (json.loads(cli(*search, count).out) for count in (2, 5))
    assert result["trials"][:2] == first["trials"]
    assert len({trial["lr"] for trial in result["trials"]}) == 5
    assert "pruned" in {trial["state"] for trial in result["trials"]}
    assert result["val_map50"] == max(trial["val_map50"] for trial in result["trials"] if trial["state"] == "complete")
    runs = children(project, "search gema")
    assert len(runs) == 5
    assert not [name for run in runs for name in run.data.metrics if name.startswith("test")]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    project = whole_project(tmp_path_factory.mktemp("tables"), 50)
    with editing(project) as params:
        for model in params["models"].values():
            model["evaluate"] = {"resamples": 200}
    return project


@pytest.mark.long
@pytest.mark.parametrize("name", TABLES)
def test_each_of_the_papers_tables_runs(sample, name):
    rows = json.loads(
        command(
            sample.root, "threatscope", "study", name, "--seeds", 1, "--set", "steps=1", "--set", "batch=4", "--json"
        ).stdout
    )
    assert [(row["name"], row["steps"]) for row in rows] == [(row, 1) for row in TABLES[name]]
    runs = children(sample, f"study {name}")
    assert len({json.dumps(run.data.params, sort_keys=True) for run in runs}) == len(rows), "each row differs"
