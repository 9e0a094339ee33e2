"""The nightly flow `retrain`: new data, the gate, and approval."""

import json
import re

import pytest

from threatscope.datasets.dataset import Dataset

from projects import wait_for
from teams import BUCKET

pytestmark = pytest.mark.team


def test_a_schedule_fires_and_with_nothing_new_a_fresh_clone_trains_nothing(team, branch):
    schedules = f"/deployments/{branch.deployment_id('retrain')}/schedules"
    (schedule,) = team.prefect.http.post(schedules, json=[{"schedule": {"interval": 5}}]).raise_for_status().json()
    wait_for(lambda: branch.runs("retrain"), 180, 0.5)
    team.prefect.delete(f"{schedules}/{schedule['id']}")
    for waiting in team.prefect.post("/flow_runs/filter", flow_runs={"state": {"type": {"any_": ["SCHEDULED"]}}}):
        if waiting["deployment_id"] == branch.deployment_id("retrain"):
            team.prefect.http.delete(f"/flow_runs/{waiting['id']}")
    run = branch.runs("retrain")[0]
    team.prefect.finish(run["id"])
    assert run["auto_scheduled"]
    team.prefect.wait_for_log(run["id"], "Nothing was trained")
    assert branch.runs("stage") == []
    assert len(team.mlflow.versions()) == 1
    team.wait_for_notice("gema/1: pass, not promoted")  # Another flow trained it, and none had judged it.


def test_new_images_retrain_and_a_pass_waits_for_approval(retraining):
    assert len(Dataset.load(retraining.branch.workers_clone.derived("xray", "split")).images) == 70
    assert "champion" not in str(retraining.model_while_paused)
    assert retraining.notice_while_paused.startswith("gema/2: pass, not promoted")


def test_the_runs_log_says_what_was_added_and_what_the_gate_found(team, retraining):
    for words in ("Added 70 images to xray", "gema/2 is now the champion", "Recorded on the branch"):
        team.prefect.wait_for_log(retraining.id, words)


def test_an_approval_is_in_the_record_and_the_champion_is_in_git_and_the_bucket(team, retraining, team_cli, tmp_path):
    team.go_back_to(retraining.snapshot)
    team.git("clone", "--quiet", team.origin, tmp_path / "clone")
    record = team_cli(tmp_path / "clone", "history", "gema", "--json")
    assert record["champion"] == 2
    assert record["entries"][0]["reason"] == "Approved by the shift lead."

    releases = f"{retraining.snapshot.commit}:releases/gema"
    assert json.loads(team.git("show", f"{releases}/000001.json"))["version"] == 2
    dvc_file = team.git("show", f"{releases}/versions/{record['bundle_sha256'][:12]}.dvc")
    md5 = re.search(r"md5: (\S+)", dvc_file)[1]
    assert team.keys(f"dvc/files/md5/{md5[:2]}/{md5[2:]}")


@pytest.mark.long
def test_a_request_is_judged_and_a_withdrawn_challenger_is_left_alone(team, branch_with_champion, team_cli):
    branch = branch_with_champion
    folder = branch.project.root
    branch.shell("dvc", "pull", "--force")
    requested = team.mlflow.copy_version_of_other()
    for version in (1, 2):
        team_cli(folder, "promote", f"gema/{version}", "--override", "--reason", "A drill")
    team_cli(folder, "rollback", "gema")
    team.mlflow.move_champion_alias(requested)
    run = branch.submit("retrain", may_promote=["gema"])
    team.prefect.finish(run)
    record = team_cli(folder, "history", "gema", "--json")
    last_entries = [(entry["action"], entry["version"]) for entry in record["entries"][-2:]]
    assert last_entries == [("requested", 3), ("refused", 3)]
    assert record["entries"][-1]["reason"] == "Requested in MLflow"
    assert (record["champion"], team.mlflow.champion_alias()) == (1, 1)
    assert not [artifact for artifact in team.prefect.artifacts(run) if "gema/2" in artifact["description"]]


@pytest.mark.long
def test_two_runs_at_once_train_once(team, branch_with_champion, delivery):
    branch = branch_with_champion
    branch.change_training(seed=3)
    branch.push()
    inboxes = [{"dataset": "xray", "source": team.upload(delivery, f"{branch.name}/inbox")}]
    for run in [branch.submit("retrain", inboxes=inboxes), branch.submit("train")]:
        team.prefect.finish(run)
    assert len(branch.runs("stage")) == 1
    assert team.is_up_to_date(branch.workers_clone.root)


@pytest.mark.long
def test_failed_validation_is_not_retried_and_records_nothing(team, branch_with_champion, delivery):
    branch = branch_with_champion
    source = team.upload(delivery, f"{branch.name}/inbox")
    team.s3.put_object(Bucket=BUCKET, Key=f"{branch.name}/inbox/images/broken.jpg", Body=b"no image")
    team.s3.put_object(Bucket=BUCKET, Key=f"{branch.name}/inbox/labels/broken.txt", Body=b"")
    branches_before = team.git("show-ref")
    run = branch.submit("retrain", inboxes=[{"dataset": "xray", "source": source}])
    assert "broken.jpg" in team.prefect.finish(run, "FAILED")["message"]
    assert team.prefect.tasks(run)["validate@xray"]["run_count"] == 1
    assert team.git("show-ref") == branches_before
