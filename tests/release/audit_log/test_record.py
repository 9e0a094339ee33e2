"""The record's copies: kills, writers at once, backups, clones, forks and edits."""

import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from mlflow import MlflowClient

from threatscope import Detector
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import sqlite_uri
from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.dvc import dvc
from threatscope.release.audit_log.mlflow_copy import EXPERIMENT, MlflowCopy
from threatscope.release.audit_log.transfer import transfer_record
from threatscope.release.lineage.parent_models import find_parent, parent_tags
from threatscope.release.registry.mlflow_versions import list_versions
from threatscope.runtime.bundle import WEIGHTS
from threatscope.runtime.record.entries import Entry

from projects import command, put_in_service, record_of
from registries import (
    GOOD,
    IMAGE,
    LOOSE,
    NO_SCISSORS,
    SCISSORS_ONLY,
    STRICT,
    actions,
    alias,
    copy_of,
    history,
    move_alias,
    promote,
    restore_backup,
    store_of,
)


@pytest.fixture
def shared(project, tmp_path):
    """The address of a store with the five versions that is not the project's own."""
    record_of(project).sync()  # So that its paths are this copy's.
    return sqlite_uri(shutil.copy(project.database, tmp_path / "shared.db"))


def bare_clone(project, folder):
    """Enough of a project to have its own copies of the record."""
    (folder / ".dvc").mkdir(parents=True)
    shutil.copy(project.params, folder)
    return ProjectPaths(folder)


def in_processes(*works):
    """Forked, so that they start at once. Returns their exit codes."""
    processes = [multiprocessing.get_context("fork").Process(target=work) for work in works]
    for process in processes:
        process.start()
    for process in processes:
        process.join(180)
    return [process.exitcode for process in processes]


def test_the_champion_is_loaded_without_mlflow_and_never_from_damaged_files(project):
    champion = put_in_service(project, STRICT)
    code = "import sys, threatscope; print(threatscope.Detector.load('gema').version, 'mlflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "gema/2 False"
    for copy in project.machine_releases.glob(f"gema/versions/*/bundle/{WEIGHTS}"):
        copy.write_bytes(b"damaged")
    assert Detector.load("gema").bundle.sha256 == champion.bundle_sha256


@pytest.mark.parametrize("place", ["one project", "clones with a shared store"])
def test_of_promotions_at_once_exactly_one_wins(project, shared, tmp_path, place):
    barrier, uri = multiprocessing.get_context("fork").Barrier(3), None if place == "one project" else shared
    known = list_versions(store_of(project), "gema")

    def contender(version):
        def work():
            record = record_of(bare_clone(project, tmp_path / str(version.number)) if uri else project, uri=uri)
            basis = record.sync()
            barrier.wait()
            facts = {"version": version.number, "bundle_sha256": version.sha256}
            try:
                record.append(Entry(model="gema", action="promote", who="test", **facts), basis)
            except ThreatscopeError as error:
                os._exit(3 if "changed meanwhile" in str(error) else 4)

        return work

    codes = in_processes(*map(contender, known[:3]))
    assert sorted(codes) == [0, 3, 3]
    winner = codes.index(0) + 1
    assert ([entry.version for entry in record_of(project, uri=uri).entries()], alias(project, uri)) == (
        [winner],
        winner,
    )


@pytest.mark.parametrize(
    ("is_shared", "call", "wanted"),
    [
        (False, "log_batch", STRICT),
        (False, "set_registered_model_alias", STRICT),
        (True, "log_batch", GOOD),  # After the entry's text, and before its claim.
        (True, "set_model_version_tag", STRICT),
        (True, "set_registered_model_alias", STRICT),
    ],
)
def test_after_a_kill_every_copy_and_the_alias_come_to_agree(
    project, shared, monkeypatch, cli, is_shared, call, wanted
):
    if is_shared:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", shared)
    put_in_service(project, GOOD)

    def work():
        def and_die(*arguments, **options):
            original(*arguments, **options)
            os.kill(os.getpid(), signal.SIGKILL)

        original = getattr(MlflowClient, call)
        setattr(MlflowClient, call, and_die)
        put_in_service(project, STRICT)

    assert in_processes(work) == [-signal.SIGKILL]
    assert Detector.load("gema").version == f"gema/{wanted}"
    assert actions(cli) == [("promote", version) for version in range(GOOD, wanted + 1)], "and no request is made up"
    assert alias(project) == wanted


def test_a_server_follows_on_after_the_store_is_restored_from_a_backup(project, cli, tmp_path):
    put_in_service(project, GOOD)
    backup = shutil.copy(project.database, tmp_path / "backup.db")
    put_in_service(project, STRICT)
    champion, challenger = Detector.load("gema").latest(), Detector.load("gema@challenger")
    restore_backup(project, backup)
    assert (champion.latest() is champion, alias(project)) == (True, STRICT)
    put_in_service(project, LOOSE)
    assert (champion.latest().version, actions(cli)) == ("gema/3", [("promote", number) for number in (1, 2, 3)])
    with closing(sqlite3.connect(project.database)) as connection, connection:  # As another process would.
        connection.execute("UPDATE registered_model_aliases SET version = 2 WHERE alias = 'challenger'")
    assert challenger.latest().version == "gema/2"


def test_a_server_without_a_clone_does_not_step_back_with_a_restored_store(project, shared, tmp_path, monkeypatch):
    put_in_service(project, GOOD, uri=shared)
    backup = shutil.copy(tmp_path / "shared.db", tmp_path / "backup.db")
    put_in_service(project, STRICT, uri=shared)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared)
    served = Detector.load("gema")
    shutil.copy(backup, tmp_path / "shared.db")
    assert (served.latest() is served, Detector.load("gema").version) == (True, "gema/2")

    # The backup comes back again, and a clone that lacks the lost entry promotes before anyone notices.
    shutil.copy(backup, tmp_path / "shared.db")
    put_in_service(bare_clone(project, tmp_path / "clone"), LOOSE, uri=shared)
    with pytest.raises(ThreatscopeError, match="disagree from entry 2"):
        served.latest()
    record_of(project, uri=shared).merge("store", Entry(model="gema", action="merged", who="test"))
    assert served.latest().version == "gema/3"


def test_a_store_that_has_lost_its_record_does_not_go_by_its_alias_again(project, shared, tmp_path):
    put_in_service(project, GOOD, uri=shared)
    client = store_of(project, shared).client
    client.rename_experiment(client.get_experiment_by_name(EXPERIMENT).experiment_id, "gone")
    move_alias(project, SCISSORS_ONLY, shared)
    lane = record_of(ProjectPaths(tmp_path), uri=shared)
    assert lane.refresh() == []
    record_of(project, uri=shared).sync()
    assert [(entry.action, entry.version) for entry in lane.refresh()] == [("promote", 1), ("requested", 4)]


def test_git_clean_and_an_older_checkout_lose_no_promotion(project, cli, tmp_path, monkeypatch):
    cleaned = copy_of(project, tmp_path / "cleaned")
    monkeypatch.chdir(cleaned.root)
    first, second = (put_in_service(cleaned, version) for version in (STRICT, LOOSE))
    assert cli("sync").status == 0
    command(cleaned.root, "git", "clean", "-fdx", "--quiet")
    assert [path for path in (cleaned.releases, cleaned.database, cleaned.root / ".dvc/cache") if path.exists()] == []
    assert Detector.load("gema").bundle.sha256 == second.bundle_sha256
    assert "releases/gema lacks the newest entries" in cli("history", "gema").out
    assert cli("rollback", "gema").status == 0
    assert Detector.load("gema").bundle.sha256 == first.bundle_sha256
    assert len(list(cleaned.releases.glob("gema/*.json"))) == 3
    assert len(list(cleaned.releases.glob(f"gema/versions/*/bundle/{WEIGHTS}"))) == 2

    command(cleaned.root, "git", "add", "--all")
    command(cleaned.root, "git", "commit", "--quiet", "--message", "Release")
    command(cleaned.root, "git", "switch", "--quiet", "--detach", "HEAD~")
    assert (Detector.load("gema").version, len(actions(cli))) == ("gema/2", 3)
    command(cleaned.root, "git", "switch", "--quiet", "-")  # Reading has left nothing in git's way.


def test_a_fresh_clone_scans_reads_the_history_and_runs_the_gate(project, cli, tmp_path, monkeypatch):
    """The recipe in docs/release.md. The clone's folder has a name that is awkward in an address."""
    origin = copy_of(project, tmp_path / "origin")
    monkeypatch.chdir(origin.root)
    put_in_service(origin, GOOD)
    assert promote(cli, SCISSORS_ONLY)[0] == "fail"
    champion = put_in_service(origin, STRICT)
    cli("sync")
    dvc(origin, "remote", "add", "--quiet", "--default", "storage", str(tmp_path / "remote"))
    command(origin.root, "git", "add", "--all")
    command(origin.root, "git", "commit", "--quiet", "--message", "Release")
    dvc(origin, "push", "--quiet")
    wanted = history(cli)

    clone = ProjectPaths(tmp_path / "a%20clone? #1")
    command(tmp_path, "git", "clone", "--quiet", "--config", "core.autocrlf=false", origin.root, clone.root)
    monkeypatch.chdir(clone.root)
    assert history(cli) == wanted
    assert "Run `dvc pull`" in cli("scan", "gema", origin.root / IMAGE).err
    dvc(clone, "pull", "--quiet")
    assert Detector.load("gema").bundle.sha256 == champion.bundle_sha256
    assert not clone.database.exists()

    result = json.loads(cli("promote", "gema", "--dry-run", "--json").out)
    assert (result["verdict"], result["champion"], result["test_set_uses"]) == ("fail", STRICT, 1)
    assert [comparison["name"] for comparison in result["comparisons"]] == ["gema/2", "gema/1"]
    assert {check["name"]: check["result"] for check in result["checks"]}["data validation"] == "pass"
    # The new store has the champions under their own numbers, and gives no number of the record to another bundle.
    numbers = [version.number for version in list_versions(store_of(clone), "gema")]
    assert (numbers, alias(clone), history(cli)) == ([GOOD, STRICT, NO_SCISSORS], STRICT, wanted)
    assert clone.git("status", "--porcelain") == ""

    # After a promotion, the committed model is the champion. The gate runs all the same, even after an override.
    put_in_service(clone, NO_SCISSORS, action="override")
    done = cli("promote", "gema", "--dry-run", "--json")
    again = json.loads(done.out)
    assert (done.status, again["version"], again["champion"], again["verdict"]) == (1, NO_SCISSORS, NO_SCISSORS, "fail")
    assert (again["checks"], again["comparisons"]) == (result["checks"], result["comparisons"])
    assert sorted(path.name for path in tmp_path.iterdir()) == [clone.root.name, "origin", "remote"]


def test_the_store_follows_a_project_that_was_moved(project, tmp_path, monkeypatch):
    put_in_service(project, GOOD)
    leave_out = shutil.ignore_patterns("data", "cache", ".git")
    moved = ProjectPaths(shutil.copytree(project.root, tmp_path / "50%25 moved?", symlinks=True, ignore=leave_out))
    monkeypatch.chdir(moved.root)
    assert Detector.load("gema").version == "gema/1"
    source = store_of(moved).client.get_model_version_download_uri("gema", "1")
    assert source.startswith(moved.root.as_uri())
    assert list(moved.local.glob("releases/gema/versions/*")), "without git, the machine's copy is a local folder"


def test_an_edited_entry_is_refused_and_a_shortened_record_is_only_behind(project, cli):
    for version in (GOOD, STRICT, LOOSE):
        put_in_service(project, version)
    cli("sync")
    first, second, third = sorted(project.releases.glob("gema/*.json"))
    third.unlink()
    second.write_bytes(b"\xef\xbb\xbf" + second.read_bytes().replace(b"\n", b"\r\n"))  # As git may check it out.
    assert Detector.load("gema").version == "gema/3"

    original = first.read_text()
    for damage, words in (
        (original.replace('"test"', '"someone else"'), "000001.json: it has been edited"),
        (f"<<<<<<< HEAD\n{original}", "unresolved merge"),
        (second.read_text(), "entry 1 does not follow"),
        (None, "000001.json is missing"),
    ):
        first.write_text(damage) if damage else first.unlink()
        for done in (cli("scan", "gema", IMAGE), cli("rollback", "gema")):
            assert (done.status, words in done.err, "--keep machine" in done.err) == (1, True, True), done.err
    assert cli("sync", "gema", "--keep", "releases", "--reason", "no").status == 1
    assert cli("sync", "gema", "--keep", "machine", "--reason", "an edit").status == 0
    assert (first.read_text(), third.exists(), len(actions(cli))) == (original, True, 3)


def test_a_fork_is_refused_until_one_copy_is_kept_and_the_other_is_not_lost(project, shared, cli, tmp_path):
    put_in_service(project, GOOD)
    cli("sync")
    other = bare_clone(project, tmp_path / "other")
    shutil.copytree(project.releases, other.releases)
    theirs = put_in_service(other, STRICT, uri=shared)
    ours = put_in_service(project, LOOSE)
    shutil.copy(other.machine_releases / "gema" / "000002.json", project.releases / "gema")  # As a merge would.

    for done in (cli("scan", "gema", IMAGE), cli("history", "gema"), cli("promote", "gema/1"), cli("sync")):
        assert (done.status, "disagree from entry 2" in done.err) == (1, True)
    assert cli("sync", "gema", "--keep", "releases").status == 2
    assert cli("sync", "gema", "--keep", "releases", "--reason", "theirs is in the lanes").status == 0
    assert actions(cli) == [("promote", GOOD), ("promote", STRICT), ("merged", None)]
    assert (Detector.load("gema").bundle.sha256, alias(project)) == (theirs.bundle_sha256, STRICT)
    assert history(cli)["entries"][2]["set_aside"] == [ours.as_json()]
    assert history(cli, "--at", ours.when)["certain"] is False
    assert MlflowCopy(store_of(project), "gema").read({}) == record_of(project).entries(with_store=False)


def test_a_record_from_a_shared_store_is_not_continued_by_someone_who_forgot_its_address(project, shared, cli):
    put_in_service(project, GOOD, uri=shared)
    put_in_service(project, STRICT, uri=shared)
    for done in (cli("rollback", "gema"), cli("promote", "gema/3")):
        assert (done.status, "Set MLFLOW_TRACKING_URI" in done.err) == (1, True)
    move_alias(project, LOOSE)
    assert (len(actions(cli)), alias(project)) == (2, STRICT)


def test_a_rollback_checks_the_files_that_servers_will_get(project, shared, cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared)
    earlier = put_in_service(project, GOOD)
    put_in_service(project, STRICT)
    (weights,) = project.root.glob(f"mlruns/*/artifacts/model-{earlier.bundle_sha256[:12]}/artifacts/bundle/{WEIGHTS}")
    weights.rename(aside := weights.with_suffix(".aside"))
    try:
        done = cli("rollback", "gema")
        assert (done.status, "delete the version in MLflow" in done.err, alias(project)) == (1, True, STRICT)
        store_of(project).client.delete_model_version("gema", str(GOOD))
        assert (cli("rollback", "gema").status, alias(project)) == (0, 6)
    finally:
        aside.rename(weights)


def test_the_record_moves_to_another_store_once_with_its_champions_and_their_parent_models(project, tmp_path):
    store = store_of(project)
    parent = list_versions(store, "gema")[STRICT - 1]
    for key, value in parent_tags(parent).items():
        store.client.set_model_version_tag("gema", str(SCISSORS_ONLY), key, value)
    put_in_service(project, SCISSORS_ONLY)
    uri = sqlite_uri(tmp_path / "team.db")
    child = transfer_record(record_of(project), record_of(project, uri=uri))
    assert transfer_record(record_of(project), record_of(project, uri=uri)) is None
    team = record_of(ProjectPaths(tmp_path), uri=uri)  # A machine that has only the store.
    assert (team.entries(), alias(project, uri)) == (record_of(project).entries(), SCISSORS_ONLY)
    model_versions, parent_version = find_parent(team.versions, child)
    assert (parent_version.number, model_versions.bundle(parent_version).sha256) == (STRICT, parent.sha256)
    team.versions.store.client.delete_model_version("gema", str(STRICT))
    assert find_parent(team.versions, child) is None
