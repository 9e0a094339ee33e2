"""`team setup` and `team check`."""

import re
import shutil

import pytest

from teams import SETUP

pytestmark = pytest.mark.team


def what_setup_makes(team):
    deployments = team.prefect.post("/deployments/filter")
    return {
        "schedules": {entry["id"]: [schedule["id"] for schedule in entry["schedules"]] for entry in deployments},
        "automations": {automation["id"] for automation in team.prefect.post("/automations/filter")},
        "objects": team.keys(""),
        "commit": team.git("rev-parse", "main"),
    }


def test_setting_up_again_changes_nothing(team):
    before = what_setup_makes(team)
    team.shell(*SETUP)
    assert what_setup_makes(team) == before
    assert len(before["schedules"]) == 6
    assert len(before["automations"]) == 3
    assert team.prefect.get("/work_pools/gpu")["concurrency_limit"] == 2
    assert team.prefect.get("/work_pools/cpu/queues/pipeline")["concurrency_limit"] == 1


def test_setup_refuses_data_that_dvc_has_not_recorded(team, tmp_path):
    folder = shutil.copytree(team.project.root, tmp_path / "copy", symlinks=True)
    label = next((folder / "data" / "raw" / "xray" / "labels").iterdir())
    label.write_text(label.read_text() + "\n")
    assert "differs from what data/raw/xray.dvc" in team.shell(*SETUP, folder=folder, check=False).stderr


def test_the_check_finds_no_error_in_a_sound_team(team):
    assert [finding for finding in team.check().values() if finding.startswith("error")] == []


def test_the_check_names_each_wrong_credential(team):
    findings = team.check(AWS_SECRET_ACCESS_KEY="no", MLFLOW_TRACKING_PASSWORD="no", PREFECT_API_AUTH_STRING="no:no")
    for part, advice in (("remote", "AWS credentials"), ("tracking", "_PASSWORD"), ("prefect", "AUTH_STRING")):
        assert re.match(f"error: .*{advice}", findings[part]), findings[part]
