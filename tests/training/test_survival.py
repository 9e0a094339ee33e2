"""Real processes, killed or cut off from their server."""

import os
import signal
import sys

import pytest
from mlflow import MlflowClient

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.core.files import read_json
from threatscope.pipeline.dvc import dvc_command
from threatscope.release.registry.store import Store

from projects import (
    DATA_STAGES,
    command,
    editing,
    free_port,
    mlflow_server,
    run_stages,
    small_project,
    started,
    wait_for,
)


def epochs_done(project):
    return sum(len(read_json(path)) for path in project.checkpoints.glob("*/history.json"))


def only_run(uri):
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("threatscope").experiment_id])
    return run, sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "box_loss"))


def prepared(folder, **train):
    project = small_project(folder, **{"network": "yolov8"} | train)
    run_stages(project, "xray", "prepare", *DATA_STAGES)
    return project


def test_after_kill_9_dvc_repro_continues_in_the_same_run(tmp_path):
    project = prepared(tmp_path, epochs=12)
    repro = dvc_command("repro", "--single-item", "train@gema")
    with started(tmp_path, *repro) as process:
        wait_for(lambda: epochs_done(project) >= 2)
        os.killpg(process.pid, signal.SIGKILL)
    done = epochs_done(project)
    said = command(tmp_path, *repro).said
    assert done < 12
    assert "continuing after epoch" in said
    assert "epoch 1," not in said
    run, steps = only_run(f"sqlite:///{tmp_path}/mlflow.db")
    assert (run.info.status, steps) == ("FINISHED", list(range(1, 13)))


def test_a_kill_while_the_store_is_made_leaves_none_that_is_broken(tmp_path):
    script = (
        "import os, pathlib, threatscope, alembic.op\n"
        "from threatscope.config.tracking import Tracking\n"
        "from threatscope.config.paths import ProjectPaths\n"
        "from threatscope.release.registry.store import Store\n"
        "add = alembic.op.add_column\n"
        "alembic.op.add_column = lambda *given, **named: (add(*given, **named), os._exit(9))\n"
        "Store(ProjectPaths(pathlib.Path.cwd()), Tracking()).client"
    )
    assert command(tmp_path, sys.executable, "-c", script, check=False).returncode == 9
    assert Store(ProjectPaths(tmp_path), Tracking()).experiment()[1]


def test_two_processes_use_the_custom_loss_and_make_one_run(tmp_path):
    project = prepared(tmp_path, devices=2, switches={"box_loss": "inner-ciou"}, epochs=2)
    # Each process notes the calls of the loss, through a hook that Python loads at start-up.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def watch(frame, event, _):\n"
        "    if event == 'call' and frame.f_code.co_name == 'scaled_iou':\n"
        "        open('loss-on-rank-' + str(sys.modules['torch'].distributed.get_rank()), 'w').close()\n"
        "        sys.setprofile(None)\n"
        "def start(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'threatscope.training.learner':\n"
        "        sys.setprofile(watch)\n"
        "sys.addaudithook(start)\n"
    )
    search_path = os.pathsep.join([str(tmp_path), *sys.path])
    said = command(tmp_path, "threatscope", "stage", "train", "gema", PYTHONPATH=search_path).said
    assert said.count("gema: epoch 2, 100% done") == 1, "the first process's log reaches the terminal, once"
    assert sorted(path.name for path in tmp_path.glob("loss-on-rank-*")) == ["loss-on-rank-0", "loss-on-rank-1"]
    run, steps = only_run(f"sqlite:///{tmp_path}/mlflow.db")
    assert (run.data.params["devices"], steps) == ("2", [1, 2])
    assert read_json(project.model("gema").run / "run.json")["results"]["steps"] == 4


@pytest.mark.long
def test_a_server_that_goes_away_loses_neither_training_nor_metrics(tmp_path, cli, monkeypatch):
    project, port = prepared(tmp_path / "project", epochs=25), free_port()
    with editing(project) as params:
        uri = params["tracking"]["uri"] = f"http://127.0.0.1:{port}"
    server = mlflow_server(tmp_path / "server", port)
    server.__enter__()
    with started(
        project.root, "threatscope", "stage", "train", "gema", MLFLOW_HTTP_REQUEST_MAX_RETRIES="0"
    ) as training:
        try:
            wait_for(lambda: epochs_done(project) >= 2)
        finally:
            server.__exit__(None, None, None)
        assert training.wait() == 0
    assert "MLflow does not answer" in (project.root / "process.log").read_text()
    run_stages(project, "gema", "package", "evaluate")
    with mlflow_server(tmp_path / "server", port):
        run_stages(project, "", "register")
        run, steps = only_run(uri)
        assert (run.info.status, steps) == ("FINISHED", list(range(1, 26)))
        monkeypatch.chdir(project.root)
        command(project.root, *dvc_command("commit", "--force", "prepare", "ingest", "validate", "split"))
        assert cli("promote", "gema", "--override", "--reason", "over HTTP").status == 0
        assert "over HTTP" in cli("history", "gema").out
        assert cli("scan", "gema", project.raw("xray") / "images" / "bag_0001.jpg").status == 0
