"""An alias that is moved by hand is a request: nothing of ours serves it until the gate has passed it."""

import json
import re
import sys
from datetime import UTC, datetime

import httpx
import psutil
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED

from threatscope import Detector
from threatscope.release.registry.mlflow_versions import create_version, list_versions
from threatscope.release.registry.runs import parent_run

from projects import free_port, put_in_service, record_of, started, wait_for
from registries import (
    GOOD,
    IMAGE,
    LOOSE,
    SCISSORS_ONLY,
    STRICT,
    WIDE_MARGINS,
    actions,
    alias,
    history,
    move_alias,
    promote,
    set_gate,
    store_of,
)


def test_a_refused_version_is_not_served_by_its_alias_and_is_judged_when_asked_for(project, cli):
    put_in_service(project, GOOD)
    following = Detector.load("gema")
    move_alias(project, SCISSORS_ONLY)
    moment = datetime.now(UTC).isoformat()
    assert [Detector.load(name).version for name in ("gema", "gema@champion")] == ["gema/1", "gema/1"]
    assert following.latest() is following
    assert (alias(project), actions(cli)) == (GOOD, [("promote", GOOD), ("requested", SCISSORS_ONLY)])
    assert (history(cli, "--at", moment)["champion"], history(cli, "--at", moment)["certain"]) == (GOOD, True)
    assert json.loads(cli("status", "--json").out)["models"]["gema"]["requested"] == SCISSORS_ONLY
    assert store_of(project).client.get_model_version("gema", "4").tags["service"] == "requested"

    assert "Say which" in cli("promote", "gema", "--override", "--reason", "for the challenger").err
    assert promote(cli, None)[0] == "fail"
    assert actions(cli)[2:] == [("refused", SCISSORS_ONLY)]
    assert "Someone has asked" not in cli("history", "gema").out

    set_gate(project, margins=WIDE_MARGINS)
    move_alias(project, STRICT)
    assert promote(cli, None)[0] == "pass"
    assert (actions(cli)[3:], alias(project)) == ([("requested", STRICT), ("promote", STRICT)], STRICT)
    assert following.latest().version == "gema/2"
    cli("rollback", "gema")
    assert alias(project) == GOOD, "and never to the version that was only asked for"


def test_an_alias_gives_no_first_champion_and_removing_it_withdraws_none(project, cli):
    move_alias(project, LOOSE)
    assert "has no champion" in cli("scan", "gema", IMAGE).err
    assert (alias(project), actions(cli)) == (None, [("requested", LOOSE)])
    put_in_service(project, GOOD)
    put_in_service(project, STRICT)
    client = store_of(project).client
    client.delete_registered_model_alias("gema", "champion")
    assert (actions(cli)[-1], alias(project)) == (("requested", None), STRICT)
    move_alias(project, GOOD)
    assert (actions(cli)[-1], alias(project)) == (("requested", GOOD), STRICT), "an earlier champion is a request too"

    champion, count = history(cli)["bundle_sha256"], len(actions(cli))
    client.delete_model_version("gema", str(STRICT))
    assert (len(actions(cli)), Detector.load("gema").version) == (count, "gema/2")
    assert client.get_model_version_by_alias("gema", "champion").tags["bundle_sha256"] == champion


def test_an_ungated_champion_is_judged_when_it_is_promoted(project, cli):
    put_in_service(project, GOOD)
    put_in_service(project, SCISSORS_ONLY, action="moved")  # As the migration enters it.
    assert json.loads(cli("status", "--json").out)["models"]["gema"]["ungated"]
    done = cli("promote", "gema@champion")
    assert (done.status, "stays in service, ungated" in done.out) == (1, True)
    assert [comparison["name"] for comparison in history(cli)["entries"][-1]["judgement"]["comparisons"]] == ["gema/1"]
    put_in_service(project, STRICT)
    assert (cli("rollback", "gema").status, alias(project)) == (0, GOOD)
    assert "the champion already" in cli("promote", "gema@champion").out


def test_a_version_that_the_promote_button_copies_from_another_model_is_judged_like_any(project, cli):
    put_in_service(project, GOOD)
    store = store_of(project)
    worse = list_versions(store, "gema")[SCISSORS_ONLY - 1]
    model_versions = record_of(project).versions
    files = model_versions.files(worse)
    create_version(store, type(worse)("fer", 1, worse.tags), parent_run(store, "fer"), files)
    store.client.delete_model_version("gema", str(SCISSORS_ONLY))
    put_in_service(project, 1, "fer")
    copy = store.client.copy_model_version("models:/fer/1", "gema")
    assert copy.tags["verdict"] == "pass"
    move_alias(project, copy.version)
    assert Detector.load("gema").latest().version == "gema/1"
    tags = store.client.get_model_version("gema", copy.version).tags
    assert (tags["verdict"], "verdict_by" in tags) == ("not judged", False), "another model's verdict does not count"
    verdict, failed = promote(cli, None)
    assert (verdict, "floor on mAP50" in failed, alias(project)) == ("fail", True, GOOD)

    stranger = store.client.create_model_version("gema", str(project.root / "nothing"))
    move_alias(project, stranger.version)
    assert promote(cli, None) == ("inconclusive", set())
    assert actions(cli)[-2:] == [("requested", 7), ("refused", 7)]


def test_an_account_that_may_only_read_serves_the_record_and_says_once_what_it_cannot_mend(
    project, monkeypatch, tmp_path, caplog
):
    put_in_service(project, GOOD)
    move_alias(project, SCISSORS_ONLY)

    def refuse(*_, **__):
        raise MlflowException("Permission denied", PERMISSION_DENIED)

    for name in filter(re.compile("(log|set|create|delete|restore|update)_").match, dir(MlflowClient)):
        monkeypatch.setattr(MlflowClient, name, refuse)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project.database}")
    detector = Detector.load("gema")
    assert (detector.version, detector.latest() is detector, alias(project)) == ("gema/1", True, SCISSORS_ONLY)
    assert caplog.text.count("cannot be corrected from here") == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_the_ui_links_to_the_runs_puts_an_alias_back_and_ends_with_its_server(project, cli):
    put_in_service(project, GOOD)
    port, log = free_port(), project.root / "process.log"
    api = f"http://127.0.0.1:{port}/api/2.0/mlflow"
    with started(project.root, sys.executable, "-m", "threatscope", "ui", "--port", port) as process:
        wait_for(lambda: "The runs are at" in log.read_text(), pause=0.5)
        experiment = re.search(r"/#/experiments/(\d+)/runs\?workflowType=machine_learning", log.read_text())[1]
        runs = httpx.post(f"{api}/runs/search", json={"experiment_ids": [experiment]}, timeout=120).json()["runs"]
        assert sorted(run["info"]["run_name"] for run in runs) == [f"gema/{number}" for number in range(1, 6)]
        moved = {"name": "gema", "alias": "champion", "version": "4"}
        httpx.post(f"{api}/registered-models/alias", json=moved, timeout=120).raise_for_status()
        wait_for(lambda: alias(project) == GOOD, pause=0.5)
        assert "is in use" in cli("ui", "--port", port).err
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        wait_for(lambda: not [child for child in children if child.is_running() and child.status() != "zombie"], 60)
    log.unlink()
    assert actions(cli)[-1] == ("requested", SCISSORS_ONLY)
