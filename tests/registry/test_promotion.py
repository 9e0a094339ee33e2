"""The gate and its record, with real models in a real MLflow store."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime

import polars as pl
import pytest
import safetensors.torch
from mlflow import MlflowClient
from threatscope.registry.journal import Entry, Journal, in_service

from threatscope import Detector
from threatscope.config.tracking import Tracking
from threatscope.data.dataset import Dataset
from threatscope.errors import ThreatscopeError
from threatscope.evaluation.operating_point import OperatingPoint
from threatscope.inference.bundle import WEIGHTS, Bundle
from threatscope.project.layout import Project
from threatscope.project.pipeline import dvc
from threatscope.registry import journal
from threatscope.registry.donors import donor_of, tags_for_heirs
from threatscope.registry.moving import copy_champion
from threatscope.registry.store import Store
from threatscope.registry.versions import aliases, fetch_bundle, versions

from projects import editing, run_stages

ODD = "<b>knife (folding)@1"
GOOD, STRICT, LOOSE, SCISSORS_ONLY, NO_SCISSORS = range(1, 6)


@pytest.fixture(scope="module")
def registered(trained, tmp_path_factory):
    """Five versions of one model. Images that show only scissors are `hard`, and knives have an odd name."""
    project = Project(tmp_path_factory.mktemp("registry") / "project")
    shutil.copytree(
        trained.root, project.root, symlinks=True, ignore=shutil.ignore_patterns("mlflow.db*", "checkpoints")
    )
    folders, dataset = project.model("gema"), Dataset.load(project.derived("xray", "split"))
    only_scissors = dataset.boxes.filter((pl.col("class") == "scissors").all().over("image"))
    hard = pl.col("name").is_in(only_scissors["image"].implode())
    classes = ["gun", ODD, "scissors"]
    replace(
        dataset,
        about=dataset.about.model_copy(update={"classes": classes}),
        images=dataset.images.with_columns(
            pl.when(hard).then(pl.lit("hard")).otherwise(pl.lit("normal")).alias("slice:difficulty")
        ),
        boxes=dataset.boxes.with_columns(pl.col("class").replace("knife", ODD)),
    ).save(project.derived("xray", "split"))
    run_stages(project, "", "prepare")
    dvc(project, "commit", "--force", "--quiet", "prepare", "ingest", "validate", "split")

    manifest, weights = (
        dict(Bundle.load(folders.run).manifest) | {"classes": classes},
        (folders.run / WEIGHTS).read_bytes(),
    )
    for threshold, blind in ((0.3, []), (0.35, []), (0.25, []), (0.3, [0, 1]), (0.3, [2])):
        tensors = safetensors.torch.load(weights)
        for level in range(3):
            tensors[f"model.22.cv3.{level}.2.bias"][blind] = -50
        Bundle.create(folders.run, safetensors.torch.save(tensors), **manifest)
        with editing(project) as params:
            params["models"]["gema"]["evaluate"] = {"resamples": 200}
            params["models"]["gema"]["package"]["runtime"] = "torch"
            params["datasets"]["xray"]["terms"] = "Research only"
        run_stages(project, "gema", "package")
        # The model is too good for different budgets to give different thresholds.
        point = OperatingPoint(thresholds=dict.fromkeys(classes, threshold), basis="pfa", budget=0.05)
        Bundle.create(
            folders.bundle, (folders.run / WEIGHTS).read_bytes(), **manifest | {"alarm": point, "review": point}
        )
        run_stages(project, "gema", "evaluate", "register")
    shutil.copy(project.root / "mlflow.db", project.root / "unpromoted.db")
    return project


@pytest.fixture
def store(registered, monkeypatch, tmp_path):
    """The five versions, with no champion yet."""
    shutil.copy(registered.root / "unpromoted.db", tmp_path / "mlflow.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(registered.root)
    set_gate(registered)
    return Store(registered, Tracking())


def set_gate(project, **gate):
    with editing(project) as params:
        params["models"]["gema"]["gate"] = gate


def champion(store):
    return aliases(store, "gema").get("champion")


def promote(cli, version, *options):
    done = cli("promote", f"gema/{version}", "--json", *options)
    assert done.out, done.err
    result = json.loads(done.out)
    assert done.status == (0 if result["promoted"] or result["verdict"] == "pass" else 1)
    return result["verdict"], {check["name"] for check in result["checks"] if check["result"] == "fail"}


def test_the_best_on_validation_data_is_the_challenger_and_has_a_card(store):
    assert aliases(store, "gema") == {"challenger": LOOSE}
    card = store.client.get_model_version("gema", "1").description
    assert all(
        words in card for words in ("Research only", "synthetic", "mAP50: 0.", "&#60;b&#62;knife (folding)&#64;1")
    )
    run = store.client.get_run(store.client.get_model_version("gema", "1").run_id)
    assert "test_map50/classes/_b_knife_folding_1" in run.data.metrics
    page = open(f"{run.info.artifact_uri.removeprefix('file://')}/report.html").read()  # noqa: PTH123, SIM115
    assert "&lt;b&gt;knife (folding)@1" in page
    assert ODD not in page
    assert "data:image" not in page


def test_registering_again_adds_no_version(store):
    run_stages(store.project, "", "register")
    assert len(versions(store, "gema")) == 5


def test_a_worse_model_is_refused_and_an_override_needs_a_reason(store, cli):
    assert promote(cli, SCISSORS_ONLY) == ("fail", {"floor on mAP50", "floor on Pd"})
    assert "has no champion" in cli("scan", "gema", ".").err
    assert promote(cli, GOOD) == ("pass", set())
    set_gate(store.project, floors={"map50": 0.0, "pd": 0.0})
    verdict, failed = promote(cli, SCISSORS_ONLY)
    assert (verdict, "mAP50 against the champion" in failed, champion(store)) == ("fail", True, GOOD)
    assert cli("promote", "gema/4", "--override").status == 2
    promote(cli, SCISSORS_ONLY, "--override", "--reason", "a drill")
    entries = json.loads(cli("history", "gema", "--json").out)["entries"]
    assert [(entry["action"], entry["verdict"]) for entry in entries] == [
        ("refused", "fail"),
        ("promote", "pass"),
        ("refused", "fail"),
        ("override", "fail"),
    ]
    assert all(
        entries[-1][key] for key in ("who", "when", "reason", "bundle_sha256", "data_sha256", "commit", "blocked_by")
    )


def test_a_model_that_is_better_overall_but_worse_on_hard_is_refused(store, cli):
    set_gate(store.project, floors={"map50": 0.0, "pd": 0.0}, margins={"classes": 1.0}, least_threats=3)
    promote(cli, SCISSORS_ONLY)
    compared = json.loads(cli("compare", "gema", f"gema/{NO_SCISSORS}", "--json", "--resamples", 200).out)
    assert compared["better"] == "second"
    assert {threat["class"] for threat in compared["only_first_catches"]} == {"scissors"}
    verdict, failed = promote(cli, NO_SCISSORS)
    assert (verdict, champion(store)) == ("fail", SCISSORS_ONLY)
    assert all("difficulty=hard" in name for name in failed)


def test_latency_and_unvalidated_data_block_and_a_dry_run_changes_nothing(store, cli):
    assert promote(cli, GOOD, "--dry-run") == ("pass", set())
    set_gate(store.project, latency_ms=0.001)
    (stray := store.project.raw("xray") / "images" / "new.jpg").write_bytes(b"x")
    try:
        assert promote(cli, GOOD, "--dry-run") == ("fail", {"latency", "data validation"})
    finally:
        stray.unlink()
    assert Journal(store, "gema").entries() == []


def test_three_promotions_and_two_rollbacks_with_their_thresholds(store, cli):
    set_gate(store.project, margins={"overall": 0.3, "classes": 0.3, "slices": 0.3})
    points, moments = {}, {}
    for version in (GOOD, STRICT, LOOSE):
        assert promote(cli, version) == ("pass", set())
        points[version], moments[version] = (Detector.load("gema").manifest.alarm, datetime.now(UTC).isoformat())
    assert len({point.thresholds["gun"] for point in points.values()}) == 3
    for version in (STRICT, GOOD):
        assert cli("rollback", "gema", "--reason", "too many alarms").status == 0
        assert (champion(store), Detector.load("gema").manifest.alarm) == (version, points[version])
    assert cli("rollback", "gema").status == 1
    for version, moment in {**moments, None: "2001-01-01", GOOD: "2999-01-01"}.items():
        assert json.loads(cli("history", "gema", "--at", moment, "--json").out)["champion"] == version


def test_a_name_is_looked_up_without_mlflow_until_the_store_changes(store):
    def load():
        code = "import sys, threatscope; print(threatscope.Detector.load('gema').version, 'mlflow' in sys.modules)"
        return subprocess.check_output([sys.executable, "-c", code], text=True).strip()

    store.client.set_registered_model_alias("gema", "champion", "1")
    assert [load(), load()] == ["gema/1 True", "gema/1 False"]
    store.client.set_registered_model_alias("gema", "champion", "2")
    assert Detector.load("gema").version == "gema/2"
    for copy in store.project.local.glob(f"looked-up/*/{WEIGHTS}"):
        copy.write_bytes(b"damaged")
    assert Detector.load("gema").bundle.files == fetch_bundle(store, versions(store, "gema")[1]).files


def test_a_version_from_a_looser_budget_is_refused(store, cli):
    with editing(store.project) as params:
        params["models"]["gema"]["package"]["alarm"]["pfa"] = 0.01
    try:
        assert promote(cli, GOOD) == ("fail", {"thresholds fit today's budget"})
    finally:
        with editing(store.project) as params:
            params["models"]["gema"]["package"]["alarm"]["pfa"] = 0.05


def test_the_store_follows_a_project_that_was_moved(registered, tmp_path, monkeypatch):
    moved = shutil.copytree(
        registered.root, tmp_path / "moved", symlinks=True, ignore=shutil.ignore_patterns("data", "cache")
    )
    monkeypatch.chdir(moved)
    assert Detector.load("gema/1").manifest.classes[0] == "gun"
    assert versions(Store(Project(moved), Tracking()), "gema")[0].source.startswith(moved.as_uri())


def change(version, previous):
    return Entry(action="promote", version=version, previous=previous, who="test")


def test_an_alias_moved_by_hand_is_noticed_and_can_be_rolled_back(store, cli):
    Journal(store, "gema").append(change(2, None).model_copy(update={"action": "refused"}))
    moment = Journal(store, "gema").append(change(1, None)).when
    store.client.set_registered_model_alias("gema", "champion", "3")
    assert "moved outside threatscope" in cli("history", "gema").out
    assert "uncertain" in cli("history", "gema", "--at", moment).out
    cli("rollback", "gema")
    assert [(entry.action, entry.version) for entry in Journal(store, "gema").entries()] == [
        ("refused", 2),
        ("promote", 1),
        ("moved", 3),
        ("rollback", 1),
    ]


def in_processes(*works):
    """Forked, so that they start at once. Returns their exit codes."""
    processes = [multiprocessing.get_context("fork").Process(target=work) for work in works]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def own_store(store):
    """With connections of its own: a parent's must not cross a fork."""
    fresh = Store(store.project, Tracking())
    fresh.uri += "?timeout=30"
    return fresh


def test_of_promotions_at_once_exactly_one_wins(store):
    barrier = multiprocessing.get_context("fork").Barrier(4)

    def contender(version):
        def work():
            record = Journal(own_store(store), "gema")
            record.store.client  # noqa: B018
            barrier.wait()
            try:
                record.append(change(version, None))
            except ThreatscopeError:
                os._exit(3)

        return work

    codes = in_processes(*map(contender, range(1, 5)))
    assert sorted(codes) == [0, 3, 3, 3]
    assert [entry.version for entry in Journal(store, "gema").entries()] == [champion(store)] == [codes.index(0) + 1]


@pytest.mark.parametrize(("moved", "wanted"), [(False, 1), (True, 2)], ids=["before the alias moves", "after"])
def test_a_kill_in_the_middle_leaves_alias_and_record_in_agreement(store, monkeypatch, moved, wanted):
    Journal(store, "gema").append(change(1, None))

    def work():
        def die(client, *arguments):
            if moved:
                move(client, *arguments)
            os.kill(os.getpid(), signal.SIGKILL)

        move, MlflowClient.set_registered_model_alias = MlflowClient.set_registered_model_alias, die
        Journal(own_store(store), "gema").append(change(2, 1))

    assert in_processes(work) == [-signal.SIGKILL]
    assert champion(store) == in_service(Journal(store, "gema").entries()) == wanted
    monkeypatch.setattr(journal, "LEASE_SECONDS", 0.1)
    Journal(store, "gema").append(change(3, wanted))
    assert [entry.version for entry in Journal(store, "gema").entries()] == [*range(1, wanted + 1), 3]


def test_a_champion_moves_to_another_store_once(store, cli, tmp_path):
    assert promote(cli, STRICT, "--reason", "on the laptop")[0] == "pass"
    (tmp_path / "team").mkdir()
    team = Store(store.project, Tracking(), f"sqlite:///{tmp_path}/team/mlflow.db")
    copy = copy_champion(store, team, "gema")
    assert (champion(team), copy_champion(store, team, "gema")) == (1, None)
    assert fetch_bundle(team, copy).sha256 == versions(store, "gema")[STRICT - 1].tags["bundle_sha256"]
    assert "on the laptop" in Journal(team, "gema").entries()[0].reason


def test_a_champions_donor_moves_with_it_and_is_found_under_its_new_number(store, tmp_path):
    donor = versions(store, "gema")[STRICT - 1]
    for key, value in tags_for_heirs(donor).items():
        store.client.set_model_version_tag("gema", str(LOOSE), key, value)
    Journal(store, "gema").append(change(LOOSE, None))
    (tmp_path / "team").mkdir()
    team = Store(store.project, Tracking(), f"sqlite:///{tmp_path}/team/mlflow.db")
    heir = copy_champion(store, team, "gema")
    assert (heir.number, heir.tags["donor"], donor_of(team, heir).number) == (2, "gema/2", 1)
    assert fetch_bundle(team, donor_of(team, heir)).sha256 == donor.tags["bundle_sha256"]
    team.client.delete_model_version("gema", "1")
    assert donor_of(team, heir) is None


def test_retraining_starts_from_the_champion_also_with_a_new_class(store, registered, cli, tmp_path):
    project = Project(shutil.copytree(registered.root, tmp_path / "grown", symlinks=True))
    dataset = Dataset.load(project.derived("xray", "split"))
    replace(
        dataset,
        about=dataset.about.model_copy(update={"classes": ["axe", *dataset.about.classes]}),
        boxes=dataset.boxes.with_columns(pl.col("class_id") + 1),
    ).save(project.derived("xray", "split"))
    with editing(project) as params:
        params["models"]["gema"]["train"] |= {"weights": "gema@champion", "steps": 2, "lr": 1e-5}

    def retrained():
        run_stages(project, "gema", "prepare", "train")
        return json.loads((project.model("gema").run / "run.json").read_text())

    assert retrained()["results"]["best_val_map50"] < 0.1, "there is no champion yet"
    promote(cli, STRICT)
    record = retrained()
    assert (record["tags"]["donor"], record["results"]["best_val_map50"] > 0.5) == (f"gema/{STRICT}", True)
    assert record["tags"]["donor_sha256"] == Detector.load("gema").bundle.sha256
    with editing(project) as params:
        params["models"]["gema"]["train"]["weights"] = "gemma@champion"
    with pytest.raises(ThreatscopeError, match="No model gemma"):
        retrained()
