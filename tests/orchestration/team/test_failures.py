"""Trainings whose worker dies, that are cancelled, or that lose a server."""

import json
import time

import psutil
import pytest

from threatscope.core.files import read_json

from projects import wait_for

pytestmark = [pytest.mark.team, pytest.mark.long]


def submit_training(branch, **settings):
    branch.change_training(steps=None, **settings)
    branch.push()
    return branch.submit("train")


def stop_for_30_seconds(team, server):
    team.servers.running.pop(server).end()
    try:
        time.sleep(30)
    finally:
        team.servers.start(server)


def test_another_worker_continues_a_dead_ones_training(team, branch):
    mlflow_runs_before = len(team.mlflow.runs())
    run = submit_training(branch, minutes=0.4)
    team.kill_worker(branch.wait_for_checkpoint(run))
    team.prefect.finish(branch.runs("stage")[0]["id"], "CRASHED", 180)
    team.prefect.finish(run)
    assert "continuing after epoch" in team.prefect.log(branch.runs("stage")[-1]["id"])
    assert len(team.mlflow.versions()) == 2
    assert len(team.mlflow.runs()) == mlflow_runs_before + 1
    assert team.prefect.post("/work_pools/gpu/concurrency_status")["active_slots"] == 0
    assert team.is_up_to_date(branch.workers_clone.root)


def test_cancelling_leaves_no_process_behind(team, branch):
    run = submit_training(branch, minutes=10)
    processes = []
    for worker in (branch.wait_for_checkpoint(run), "cpu-1"):
        processes += psutil.Process(team.workers[worker].pid).children(recursive=True)
    working = [process for process in processes if "resource_tracker" not in " ".join(process.cmdline())]
    assert any("stage train" in " ".join(process.cmdline()) for process in working)
    team.shell("prefect", "flow-run", "cancel", run)
    for cancelled in (run, branch.runs("stage")[-1]["id"]):
        team.prefect.finish(cancelled, "CANCELLED", 120)
    wait_for(lambda: not any(process.is_running() and process.status() != "zombie" for process in working), 60, 1)


def test_s3_and_mlflow_going_down_for_30_seconds_loses_nothing(team, branch):
    run = submit_training(branch, minutes=0.25, seed=2)
    branch.wait_for_checkpoint(run)
    stop_for_30_seconds(team, "s3")
    wait_for(lambda: "stage evaluate" in team.prefect.log(run), 300, 0.5)
    stop_for_30_seconds(team, "mlflow")
    team.prefect.finish(run)

    _, new_version = team.mlflow.versions()
    curve = team.mlflow.get("metrics/get-history", run_id=new_version["run_id"], metric_key="box_loss", max_results=999)
    history = read_json(branch.workers_clone.model("gema").run / "history.json")
    assert sorted(point["step"] for point in curve["metrics"]) == [epoch["epoch"] for epoch in history]
    assert json.loads(team.shell("dvc", "status", "--cloud", "--json", folder=branch.workers_clone.root).stdout) == {}
