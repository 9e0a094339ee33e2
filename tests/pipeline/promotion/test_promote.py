"""The gate and what it enters in the record, with real models in a real MLflow store."""

import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import mlflow
import polars as pl
import pytest

from threatscope import Detector
from threatscope.config.tracking import database_of
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json
from threatscope.datasets.dataset import Dataset
from threatscope.pipeline.dvc import stale_stages
from threatscope.release.lineage.git_state import commit_matches
from threatscope.release.lineage.training_data import load_seen_images
from threatscope.release.registry.mlflow_versions import aliases, create_version, list_versions
from threatscope.release.registry.runs import parent_run
from threatscope.runtime.bundle import Bundle

from projects import command, editing, put_in_service, record_of, run_stages
from registries import (
    GOOD,
    IMAGE,
    LOOSE,
    NO_FLOORS,
    NO_SCISSORS,
    ODD,
    SCISSORS_ONLY,
    STRICT,
    WIDE_MARGINS,
    actions,
    alias,
    audit_words,
    copy_of,
    history,
    promote,
    set_gate,
    store_of,
)


def artifacts_of(store, number):
    run = store.client.get_run(store.client.get_model_version("gema", str(number)).run_id)
    return database_of(run.info.artifact_uri.replace("file://", "sqlite:///"))


def test_the_best_on_validation_data_is_the_challenger_and_has_a_card(project):
    store = store_of(project)
    assert aliases(store, "gema") == {"challenger": LOOSE}
    version = store.client.get_model_version("gema", "1")
    wanted = ("Research only", "synthetic", "mAP50: 0.", "&#60;b&#62;knife (folding)&#64;1", "cut short")
    assert [words for words in wanted if words not in version.description] == []
    assert 4900 < len(version.description) <= 5000
    assert version.tags["verdict"] == "not judged"
    assert "test_map50/classes/_b_knife_folding_1" in store.client.get_run(version.run_id).data.metrics
    page = (artifacts_of(store, 1) / "report.html").read_text()
    assert "&lt;b&gt;knife (folding)@1" in page
    assert ODD not in page
    assert "data:image" not in page


def test_each_bundle_of_one_training_has_its_own_run_and_report_also_after_registering_again(project):
    run_stages(project, "", "register")
    store = store_of(project)
    assert len(list_versions(store, "gema")) == 5
    for version in list_versions(store, "gema"):
        run = store.client.get_run(version.run_id)
        assert (run.info.run_name, "box_loss" in run.data.metrics) == (str(version), True)
        assert version.sha256 in (artifacts_of(store, version.number) / "report.html").read_text()


def test_a_worse_model_is_refused_and_an_override_needs_a_reason(project, cli):
    verdict, failed = promote(cli, SCISSORS_ONLY)
    assert (verdict, "floor on mAP50" in failed) == ("fail", True)
    assert "has no champion" in cli("scan", "gema", IMAGE).err
    assert promote(cli, GOOD, "--reason", "the first") == ("pass", set())
    set_gate(project, floors=NO_FLOORS)
    assert cli("promote", "gema/4", "--override").status == 2
    assert cli("promote", "gema/4", "--override", "--reason", "x" * 2001).status == 2
    verdict, failed = promote(cli, SCISSORS_ONLY, "--override", "--reason", "a drill")
    assert (verdict, "mAP50 against the champion" in failed, alias(project)) == ("fail", True, SCISSORS_ONLY)

    refusal, promotion, override = entries = history(cli)["entries"]
    assert [(entry["action"], entry["verdict"], entry["judgement"]["test_set_uses"]) for entry in entries] == [
        ("refused", "fail", 0),
        ("promote", "pass", 1),
        ("override", "fail", 2),
    ]
    assert all(override[key] for key in ("who", "when", "reason", "bundle_sha256", "data_sha256", "blocked_by"))
    assert [entry["parent_sha256"] for entry in entries] == [None, refusal["sha256"], promotion["sha256"]]

    # The criteria were lowered without a commit, and the entry shows both.
    assert [entry["judgement"]["criteria"]["floors"]["pd"] for entry in entries] == [0.5, 0.5, 0.0]
    assert [entry["project"]["changed"] for entry in entries] == [[], [], ["params.yaml"]]
    assert [entry["project"]["dirty"] for entry in entries] == [False, False, True]
    assert {"pass", "fail"} <= {check["result"] for check in override["judgement"]["checks"]}

    store = store_of(project)
    pages = {number: store.client.get_model_version("gema", str(number)).tags for number in (GOOD, STRICT, 4)}
    assert [(tags["service"], tags["verdict"]) for tags in pages.values()] == [
        ("former champion", "pass"),
        ("never in service", "not judged"),
        ("champion", "fail, overridden"),
    ]
    assert (pages[GOOD]["verdict_by"], pages[GOOD]["verdict_why"]) == (promotion["who"], "the first")
    assert pages[GOOD]["verdict_at"].startswith(promotion["when"][:10])

    reports = sorted((project.releases / "gema" / "reports").glob("*.html"))
    assert [path.stem.rpartition("-")[2] for path in reports] == ["2", "1", "3"], "one for each verdict"
    assert "mAP50 against the champion" in reports[2].read_text()
    in_mlflow = (artifacts_of(store, SCISSORS_ONLY) / "verdicts" / reports[2].name).read_text()
    assert ("mAP50 against the champion" in in_mlflow, "data:image" in in_mlflow) == (True, False)
    untracked = project.git("status", "--porcelain", "--untracked-files=all", "releases").splitlines()
    assert sorted(Path(line).suffix for line in untracked) == ["", ".dvc", ".dvc", ".json", ".json", ".json"]
    assert [stage for stage in stale_stages(project) if stage not in ("prepare", "register")] in ([], ["evaluate@gema"])


def test_a_model_that_is_better_overall_but_worse_on_hard_is_refused(project, cli):
    set_gate(project, floors=NO_FLOORS, margins={"classes": 1.0}, least_threats=3)
    put_in_service(project, SCISSORS_ONLY)
    compared = json.loads(cli("compare", "gema", f"gema/{NO_SCISSORS}", "--json", "--resamples", 200).out)
    assert compared["better"] == "second"
    assert {threat["class"] for threat in compared["only_first_catches"]} == {"scissors"}
    verdict, failed = promote(cli, NO_SCISSORS)
    assert (verdict, alias(project)) == ("fail", SCISSORS_ONLY)
    assert all("difficulty=hard" in name for name in failed)


def test_a_candidate_must_also_match_an_earlier_champion(project, cli):
    set_gate(project, floors=NO_FLOORS, margins=WIDE_MARGINS | {"overall": 0.2})
    put_in_service(project, GOOD)
    put_in_service(project, SCISSORS_ONLY)
    result = json.loads(cli("promote", f"gema/{NO_SCISSORS}", "--dry-run", "--json").out)
    assert [(comparison["name"], comparison["role"]) for comparison in result["comparisons"]] == [
        ("gema/4", "champion"),
        ("gema/1", "earlier"),
    ]
    assert any("gema/1" in str(check) for check in result["checks"] if check["result"] == "fail")


def test_latency_a_looser_budget_and_unvalidated_data_block_and_a_dry_run_enters_nothing(project, cli):
    set_gate(project, latency_ms=0.001)
    with editing(project) as params:
        params["models"]["gema"]["package"]["alarm"]["pfa"] = 0.01
    (stray := project.raw("xray") / "images" / "new.jpg").write_bytes(b"x")
    try:
        failed = {"latency", "data validation", "alarm thresholds fit today's budget"}
        assert promote(cli, GOOD, "--dry-run") == ("fail", failed)
    finally:
        stray.unlink()
    assert actions(cli) == []


def test_three_champions_and_two_rollbacks_with_their_thresholds(project, cli):
    points, moments = {}, {}
    for version in (GOOD, STRICT, LOOSE):
        put_in_service(project, version)
        points[version], moments[version] = Detector.load("gema").manifest.alarm, datetime.now(UTC).isoformat()
    assert len({point.thresholds["gun"] for point in points.values()}) == 3
    for version in (STRICT, GOOD):
        assert cli("rollback", "gema", "--reason", "too many alarms").status == 0
        assert (alias(project), Detector.load("gema").manifest.alarm) == (version, points[version])
    assert cli("rollback", "gema").status == 1
    for version, moment in {**moments, None: "2001-01-01", GOOD: "2999-01-01"}.items():
        answer = history(cli, "--at", moment)
        assert (answer["champion"], answer["certain"]) == (version, True)
    assert store_of(project).client.get_model_version("gema", str(LOOSE)).tags["service"] == "withdrawn"


def test_a_rollback_goes_by_the_bundle_when_the_model_was_registered_anew(project, cli, monkeypatch):
    gated = put_in_service(project, GOOD).bundle_sha256
    put_in_service(project, STRICT)
    store, model_versions = store_of(project), record_of(project).versions
    worse = list_versions(store, "gema")[SCISSORS_ONLY - 1]
    files = model_versions.files(worse)
    store.client.delete_registered_model("gema")
    assert create_version(store, replace(worse, number=1), parent_run(store, "anew"), files).number == 1
    assert cli("rollback", "gema").status == 0
    assert Detector.load("gema").bundle.sha256 == gated
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    through_mlflow = mlflow.pyfunc.load_model("models:/gema@champion").unwrap_python_model()
    assert through_mlflow.detector.bundle.sha256 == gated
    assert len(load_seen_images("gema/1", Detector.load("gema").bundle, Detector.load("gema").project)) > 300
    # Two bundles have been gema/1, so that name is refused, and each can be named by its hash.
    assert f"gema@{worse.sha256[:12]}" in cli("scan", "gema/1", IMAGE).err
    assert Detector.load(f"gema@{worse.sha256[:12]}").bundle.sha256 == worse.sha256


def test_a_bundle_that_does_not_run_is_neither_promoted_nor_rolled_back_to(project, cli, tmp_path):
    store = store_of(project)
    good = list_versions(store, "gema")[0]
    model_versions = record_of(project).versions
    files = model_versions.files(good)
    shutil.copytree(files, tmp_path / "files")
    broken = Bundle.create(tmp_path / "files" / "bundle", b"no weights", **dict(Detector.load("gema/1").manifest))
    version = replace(good, number=6, tags={**good.tags, "bundle_sha256": broken.sha256})
    create_version(store, version, parent_run(store, "broken"), tmp_path / "files")
    assert promote(cli, 6, "--override", "--reason", "try") == ("fail", {"the candidate can be loaded"})
    assert actions(cli) == [("refused", 6)]

    put_in_service(project, 6)
    put_in_service(project, GOOD)
    done = cli("rollback", "gema")
    assert (done.status, "gema/6 cannot be loaded" in done.err, history(cli)["champion"]) == (1, True, GOOD)


def test_a_missing_file_is_not_the_models_failure_nor_a_use_of_the_test_set(project, cli):
    put_in_service(project, STRICT, action="refused")  # The record knows it, and then the store loses it.
    shutil.rmtree(project.machine_releases / "gema" / "versions")
    store_of(project).client.delete_model_version("gema", str(STRICT))
    assert promote(cli, STRICT, "--override", "--reason", "try") == ("inconclusive", set())
    record = history(cli)
    entry = record["entries"][-1]
    assert (record["champion"], entry["action"], entry["test_sha256"]) == (None, "refused", None)
    assert json.loads(cli("promote", "gema/1", "--dry-run", "--json").out)["test_set_uses"] == 0


def test_a_withdrawn_version_comes_back_only_by_its_name_and_its_withdrawal_stays_on_show(project, cli, tmp_path):
    set_gate(project, margins=WIDE_MARGINS)
    put_in_service(project, GOOD)
    put_in_service(project, LOOSE)
    cli("rollback", "gema", "--reason", "misses guns in lane 4")
    for name in ("gema", "gema@challenger"):
        done = cli("promote", name)
        assert (done.status, "misses guns in lane 4" in done.err, "promote gema/3" in done.err) == (1, True, True)
    assert len(actions(cli)) == 3
    done = cli("promote", "gema/3")
    assert (done.status, "gema/3 was withdrawn" in done.out, alias(project)) == (0, True, LOOSE)
    summary = audit_words(cli, LOOSE, tmp_path / "audit").partition("What it is for")[0]
    assert ("It was withdrawn from service" in summary, "misses guns in lane 4" in summary) == (True, True)


def test_a_commit_that_lacks_a_versions_settings_is_flagged(project, cli):
    store, trained_at = store_of(project), project.commit
    with editing(project) as params:
        params["models"]["gema"]["train"]["network"] = "yolov8"
    command(project.root, "git", "commit", "--quiet", "--all", "--message", "Another model")
    try:
        store.client.set_model_version_tag("gema", "1", "commit", project.commit)
        model_versions = record_of(project).versions
        files = model_versions.files(list_versions(store, "gema")[0])
        commits = (trained_at, project.commit, "0" * 40, "none", "--help")
        answers = [commit_matches(project, commit, "gema", files / "provenance") for commit in commits]
        assert answers == [True, False, None, None, None]
        assert "does not hold its settings" in cli("promote", "gema/1").out
        assert "not-in-commit" in cli("history", "gema").out
    finally:
        project.git("reset", "--hard", trained_at)


def test_a_restored_version_shows_the_verdict_with_the_criteria_of_its_day(project, cli, tmp_path):
    set_gate(project, floors={"map50": 0.0123, "pd": 0.0, "classes": NO_FLOORS, "slices": NO_FLOORS})
    assert promote(cli, NO_SCISSORS)[0] == "pass"
    set_gate(project)
    assert cli("restore", "gema", tmp_path / "restored").status == 0
    verdict = (tmp_path / "restored" / "verdict.html").read_text()
    assert ("It passed the gate" in verdict, "0.0123" in verdict) == (True, True)
    assert "Does not meet" not in (tmp_path / "restored" / "reports" / "gema" / "report.html").read_text()


def test_retraining_starts_from_the_records_champion_and_the_card_names_its_data(project, tmp_path):
    grown = copy_of(project, tmp_path / "grown")
    dataset = Dataset.load(grown.derived("xray", "split"))
    replace(
        dataset,
        info=dataset.info.model_copy(update={"classes": ["axe", *dataset.info.classes]}),
        boxes=dataset.boxes.with_columns(pl.col("class_id") + 1),
    ).save(grown.derived("xray", "split"))
    changes = {"weights": "gema@champion", "steps": 2, "lr": 1e-5, "only": {"difficulty": "normal"}}
    with editing(grown) as params:
        params["models"]["gema"]["train"] |= changes

    def retrained():
        run_stages(grown, "gema", "prepare", "train")
        return read_json(grown.model("gema").run / "run.json")

    store = store_of(grown)
    store.client.set_registered_model_alias("gema", "champion", str(GOOD))
    assert retrained()["results"]["best_val_map50"] < 0.1, "there is no champion yet"
    champion = put_in_service(grown, STRICT)
    store.client.set_registered_model_alias("gema", "champion", str(SCISSORS_ONLY))
    run = retrained()
    assert (run["tags"]["donor"], run["results"]["best_val_map50"] > 0.5) == (f"gema/{STRICT}", True)
    assert run["tags"]["donor_sha256"] == champion.bundle_sha256

    served = Bundle.load(grown.model("gema").bundle)
    served.with_changes({}, context=["another bundle"]).save(grown.model("gema").bundle)
    run_stages(grown, "", "register")
    images = len(dataset.images.filter(pl.col("slice:difficulty") == "normal", split="train"))
    wanted = f"Trained on {images} images of the training split of xray, only where difficulty is normal"
    assert images < len(dataset.in_split("train").images)
    assert wanted in store.client.get_model_version("gema", "6").description

    with editing(grown) as params:
        params["models"]["gema"]["train"]["weights"] = "gemma@champion"
    with pytest.raises(ThreatscopeError, match="No model gemma"):
        retrained()
