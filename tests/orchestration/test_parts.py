"""What needs no server: git, inboxes, parcels and child processes."""

import sys

import psutil
import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.git import Origin, check_out, commit_as_user, git, record
from threatscope.pipeline.project.inbox import inbox_fingerprint

from builders import write
from projects import command, started, wait_for


@pytest.fixture
def origin(tmp_path):
    git(tmp_path, "init", "--quiet", "--initial-branch=main", "origin")
    commit(tmp_path / "origin", {"params.yaml": "a: 1\n\n\n\nb: 1\n", "dvc.lock": "first\n"})
    return Origin.of(tmp_path / "origin")


def commit(folder, files):
    git(write(folder, files), "add", "--all")
    command(folder, "git", "commit", "--message", "Change")


def test_results_build_on_each_other_and_on_the_teams_branch_which_is_never_changed(origin, tmp_path):
    team, first, second = (tmp_path / name for name in ("origin", "first", "second"))
    check_out(origin, first)
    assert not record(origin, first, "Nothing")
    assert record(origin, write(first, {"params.yaml": "a: 2\n\n\n\nb: 1\n", "dvc.lock": "worker's\n"}), "Retrain")
    commit(team, {"params.yaml": "a: 1\n\n\n\nb: 2\n", "dvc.lock": "user's\n"})
    check_out(origin, second)
    assert [(second / name).read_text() for name in ("params.yaml", "dvc.lock")] == ["a: 2\n\n\n\nb: 2\n", "worker's\n"]
    assert git(team, "rev-list", "--count", "main") == "2"

    check_out(origin, write(first, {"runs/.gitignore": "/gema", "runs/gema/left by a failure": ""}))
    assert not (first / "runs").exists()
    assert record(origin, write(second, {"dvc.lock": "second's\n"}), "Sooner")
    with pytest.raises(ThreatscopeError, match="git push failed"):
        record(origin, write(first, {"dvc.lock": "first's\n"}), "Later")
    assert git(team, "show", "threatscope/main:dvc.lock") == "second's"

    commit(team, {"params.yaml": "a: 3\n\n\n\nb: 2\n"})
    with pytest.raises(ThreatscopeError, match=r"have both changed params\.yaml"):
        check_out(origin, first)


def test_a_commit_needs_no_identity_and_keeps_the_users(origin, tmp_path, monkeypatch):
    folder = tmp_path / "origin"
    for name in ("GLOBAL", "SYSTEM"):
        monkeypatch.setenv(f"GIT_CONFIG_{name}", "/dev/null")
    git(folder, "config", "user.useConfigOnly", "true")
    commit_as_user(write(folder, {"params.yaml": "a: 2"}), "Without", "params.yaml")
    git(folder, "config", "user.name", "Test")
    git(folder, "config", "user.email", "test@example.com")
    commit_as_user(write(folder, {"params.yaml": "a: 3"}), "With", "params.yaml")
    assert git(folder, "log", "-2", "--format=%an").split() == ["Test", "threatscope"]


def test_uncommitted_changes_and_credentials_in_gits_address_are_refused(origin, tmp_path):
    write(tmp_path / "origin", {"params.yaml": "a: 9\n"})
    with pytest.raises(ThreatscopeError, match=r"uncommitted changes: params\.yaml"):
        check_out(origin, tmp_path / "worker")
    git(tmp_path / "origin", "remote", "add", "origin", "https://a-token@git.test/team.git")
    with pytest.raises(ThreatscopeError, match="holds credentials") as refusal:
        Origin.of(tmp_path / "origin")
    assert "a-token" not in str(refusal.value)


def test_an_inbox_is_known_by_its_listing(tmp_path):
    assert inbox_fingerprint(str(tmp_path)) is None
    first = inbox_fingerprint(str(write(tmp_path, {"a.jpg": 1})))
    assert first == inbox_fingerprint(str(tmp_path)) != inbox_fingerprint(str(write(tmp_path, {"a.txt": ""})))
    with pytest.raises(ThreatscopeError, match="no folder"):
        inbox_fingerprint(str(tmp_path / "unmounted"))


def test_children_end_when_their_parent_is_killed(tmp_path):
    script = (
        "from pathlib import Path; from threatscope.orchestration.processes import Commands\n"
        "stubborn = 'trap \"\" INT; sleep 600 & echo $! > pid.new; mv pid.new pid; wait'\n"
        "Commands(Path()).run('it', ['sh', '-c', stubborn], print)"
    )
    with started(tmp_path, sys.executable, "-c", script) as parent:
        wait_for((tmp_path / "pid").exists)
        grandchild = psutil.Process(int((tmp_path / "pid").read_text()))
        parent.kill()
    wait_for(lambda: not grandchild.is_running() or grandchild.status() == "zombie", 30)
