"""What other machines get from a team's servers: a lane its champion, and a fresh clone any version."""

import secrets
from datetime import UTC, datetime

import httpx
import pytest

from threatscope.config.paths import ProjectPaths
from threatscope.core.files import read_json, sha256_of

from projects import free_port, started, wait_for

pytestmark = pytest.mark.team


def contents_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("number", [1, 2])
def test_a_fresh_clone_restores_the_data_and_bundle_of_any_version(
    number, team, retraining, delivery, team_cli, tmp_path
):
    team.go_back_to(retraining.snapshot)
    team.git("clone", "--quiet", team.origin, tmp_path / "clone")
    restored = ProjectPaths(tmp_path / "restored")
    team_cli(tmp_path / "clone", "restore", f"gema/{number}", restored.root)
    trained_on = {1: team.project.raw("xray"), 2: delivery}[number]
    assert contents_of(restored.raw("xray")) == contents_of(trained_on)
    tags = team.mlflow.version_tags(number)
    assert sha256_of(restored.model("gema").bundle / "bundle.json") == tags["bundle_sha256"]
    assert read_json(restored.model("gema").run / "run.json")["tags"]["data_sha256"] == tags["data_sha256"]


def test_a_lane_serves_only_what_the_record_names_whatever_is_done_in_mlflows_ui(
    team, branch_with_champion, team_cli, tmp_path
):
    mlflow = team.mlflow
    folder = branch_with_champion.project.root
    password = secrets.token_hex()
    mlflow.post("users/create", username="lane", password=password)
    read_only_account = {
        "MLFLOW_TRACKING_URI": team.env["MLFLOW_TRACKING_URI"],
        "MLFLOW_TRACKING_USERNAME": "lane",
        "MLFLOW_TRACKING_PASSWORD": password,
    }
    lane = team.base / "lane"  # There, its log is searched for secrets.
    lane.mkdir()
    port = free_port()

    def lane_log():
        return (lane / "process.log").read_text()

    def served_model():
        image = (team.project.raw("xray") / "images" / "bag_0001.jpg").read_bytes()
        return httpx.post(f"http://127.0.0.1:{port}/scan", content=image, timeout=120).json()["model"]

    def wait_for_log(words):
        wait_for(lambda: words in lane_log() or server.poll() is not None, pause=0.2)
        assert words in lane_log(), lane_log()

    serve = ["threatscope", "serve", "gema", "--port", port, "--poll-seconds", 2]
    with started(lane, *serve, **read_only_account) as server:
        branch_with_champion.shell("dvc", "pull", "--force")  # The gate needs the test images.
        assert mlflow.copy_version_of_other() == 3
        wait_for_log("Serving gema/2")
        mlflow.move_champion_alias(3)
        wait_for_log("cannot be corrected from here")
        assert (served_model(), mlflow.champion_alias()) == ("gema/2", 3)

        result = team_cli(folder, "promote", "gema", "--json")
        assert (result["version"], result["promoted"], mlflow.champion_alias()) == (3, False, 2)
        assert [comparison["name"] for comparison in result["comparisons"]] == ["gema/2"]
        tags = mlflow.version_tags(3)
        assert tags["verdict"] == result["verdict"]
        assert "Blocked by" in tags["verdict_why"]

        mlflow.move_champion_alias(3)  # Back to the version that was refused.
        in_service = team_cli(folder, "history", "gema", "--at", datetime.now(UTC).isoformat(), "--json")
        assert (in_service["champion"], in_service["certain"]) == (2, True)
        assert (served_model(), mlflow.champion_alias()) == ("gema/2", 2)
        assert "is now" not in lane_log()
    entries = team_cli(folder, "history", "gema", "--json")["entries"]
    actions = [(entry["action"], entry["version"]) for entry in entries]
    assert actions == [("promote", 2), ("requested", 3), ("refused", 3), ("requested", 3)]
    assert "gema/3" not in lane_log()
    assert mlflow.champion_alias() == 2
