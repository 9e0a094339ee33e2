"""The flows `train` and `validate`: DVC's stages as Prefect's tasks, with the training on GPU workers."""

import sys

import pytest

from threatscope.core.files import read_json

from teams import BUCKET

pytestmark = pytest.mark.team


def test_a_deployment_takes_raw_data_to_registered_models(team, first_run):
    team.go_back_to(first_run.snapshot)
    assert len(team.mlflow.versions("gema")) == 1
    assert len(team.mlflow.versions("other")) == 1
    assert team.is_up_to_date(team.workers_clone("main").root)


def test_models_train_side_by_side_on_gpu_workers(team, first_run):
    runs = first_run.stage_runs
    assert {(run["name"], run["work_pool_name"]) for run in runs} == {("train@gema", "gpu"), ("train@other", "gpu")}
    assert max(run["start_time"] for run in runs) < min(run["end_time"] for run in runs)
    assert "epoch 1" in team.prefect.log(runs[0]["id"])
    coordinators_log = team.prefect.log(first_run.id)
    assert "stage evaluate" in coordinators_log
    assert "stage train" not in coordinators_log


def test_a_gpu_worker_gets_the_shards_and_no_raw_image(team, first_run):
    project = team.workers_clone("main")
    raw_sizes = {path.stat().st_size for path in (project.raw("xray") / "images").glob("*.*")}
    shard_sizes = {path.stat().st_size for path in project.derived("xray", "original").glob("*.*")}
    for cached_sizes in first_run.cached_file_sizes.values():
        assert shard_sizes <= set(cached_sizes)
        assert len(cached_sizes) < len(raw_sizes) / 2


def test_each_stage_is_a_task_with_a_table_and_a_model_links_to_mlflow(team, first_run):
    team.go_back_to(first_run.snapshot)
    assert {"ingest@xray", "train@gema", "evaluate@other", "register"} <= set(team.prefect.tasks(first_run.id))
    artifacts = team.prefect.artifacts(first_run.id)
    assert {"split@xray", "train@gema", "register"} <= {artifact["description"] for artifact in artifacts}
    mlflow_run = team.mlflow.versions()[0]["run_id"]
    assert any(mlflow_run in artifact["data"] for artifact in artifacts if artifact["type"] != "table")


def test_the_results_go_to_their_own_branch_and_the_jobs_files_are_deleted(team, first_run):
    assert "train@gema" in team.git("show", "threatscope/main:dvc.lock")
    assert "dvc.lock" not in team.git("ls-tree", "--name-only", "main").split()
    assert [key.rpartition("/")[2] for key in first_run.job_keys] == ["result.json"] * 2


def test_an_emptied_remote_is_an_error_that_notifies(team):
    team.notices.clear()
    marker = {"Bucket": BUCKET, "Key": "threatscope-team"}
    content = team.s3.get_object(**marker)["Body"].read()
    team.s3.delete_object(**marker)
    try:
        state = team.prefect.finish(team.prefect.submit("validate/team"), "FAILED")
    finally:
        team.s3.put_object(**marker, Body=content)
    assert "is empty, or is not the team's" in state["message"]
    team.wait_for_notice("validate: Failed")


@pytest.mark.long
def test_uncommitted_changes_travel_from_a_users_folder_and_are_refused_by_setup(team, branch):
    branch.shell("dvc", "pull", "--force")
    branch.shell("cp", "-r", branch.project.model("gema").bundle, "pretrained")
    branch.change_training(lr=0.00123, weights="pretrained")
    assert "uncommitted changes: params.yaml" in branch.shell("threatscope", "team", "setup", check=False).stderr
    branch.shell(sys.executable, "flows/pipeline.py")
    training = read_json(branch.project.model("gema").run / "run.json")
    assert len(branch.runs("stage")) == 1
    assert training["params"]["lr"] == "0.00123"
    assert training["results"]["carried"] > 0.9
    assert training["tags"]["mlflow.source.git.commit"] == branch.project.commit
    assert team.is_up_to_date(branch.project.root)
