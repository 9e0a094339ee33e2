"""What git gets from a project, and what `diff` reads from it. The stages run through DVC."""

import json
import shutil

import pytest

from threatscope.config.paths import ProjectPaths
from threatscope.pipeline.project.create import copy_template, create
from threatscope.pipeline.project.gitignore import OUTPUTS, ignore_outputs

from builders import voc, write
from projects import command, editing, reproduce_in_process

RELEASED_GITIGNORE = "/mlflow.db*\n/mlruns/\n/.threatscope/local/"


def commit(project):
    """Returns the files that git then holds."""
    command(project.root, "git", "add", "-A")
    command(project.root, "git", "commit", "--allow-empty", "-m", "Work")
    return command(project.root, "git", "ls-files").stdout.splitlines()


@pytest.fixture(scope="module")
def committed(tmp_path_factory):
    project = create(tmp_path_factory.mktemp("git") / "project", 50, ["xray"])
    reproduce_in_process(project, "split@xray")
    commit(project)
    return project


@pytest.fixture
def project(committed, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(committed.root, tmp_path / "project", symlinks=True))
    return ProjectPaths(tmp_path / "project")


@pytest.mark.parametrize("gitignore", [None, RELEASED_GITIGNORE], ids=["a new project", "a released one"])
def test_a_failed_run_leaves_no_output_for_git(tmp_path, gitignore):
    project = create(tmp_path / "project", 50, ["xray"])
    if gitignore:
        write(project.root, {".gitignore": gitignore})
    with editing(project) as params:
        params["datasets"]["xray"]["ingest"]["classes"] = ["gun"]
    with pytest.raises(Exception, match="failed to reproduce 'validate@xray'"):
        reproduce_in_process(project, "split@xray")
    assert list(project.derived("xray", "original").glob("*.shard"))
    write(project.root, dict.fromkeys(["runs/a/x", "models/a/x", "reports/a/x", "studies/a/runs/b/x"], "half"))
    held = commit(project)
    assert [name for name in held if name.startswith(("data", "runs", "models", "reports", "studies"))] == [
        "data/raw/.gitignore",
        "data/raw/xray.dvc",
    ]


def test_scans_that_git_holds_already_are_taken_out_and_the_run_goes_on(project, caplog):
    write(project.root, {".gitignore": RELEASED_GITIGNORE, "reports/notes.md": "Mine", "data/raw/.gitignore": ""})
    assert any(name.endswith(".shard") for name in commit(project))
    with editing(project) as params:
        params["datasets"]["xray"]["ingest"]["context"] = ["scissors"]
    reproduce_in_process(project, "ingest@xray")
    assert "remove them from the history" in caplog.text
    held = commit(project)
    assert not [name for name in held if name.endswith((".shard", ".jpg", ".parquet"))]
    assert "reports/notes.md" in held


def test_the_template_ignores_all_outputs_already(tmp_path):
    project = copy_template(tmp_path)
    before = (tmp_path / ".gitignore").read_text()
    ignore_outputs(project)
    assert (tmp_path / ".gitignore").read_text() == before
    assert set(OUTPUTS) <= set(before.splitlines())


def differences(cli, *versions):
    done = cli("diff", *versions, "--json")
    assert done.status == 0, done.err
    return {kind: changes for kind, changes in json.loads(done.out).items() if changes}


def test_diff_uses_the_stored_tables_while_they_are_current(project, cli):
    command(project.root, "git", "branch", "team/main")
    done = cli("diff", "xray@team/main")
    assert (done.out, done.err) == ("No differences.\n", "")
    assert "cannot be read at nowhere" in cli("diff", "xray@nowhere").err


def test_diff_sees_changes_that_no_stage_has_run_on(project, cli):
    (project.raw("xray") / "SYNTHETIC.md").unlink()
    delivery = write(project.root.parent / "new", {"a.jpg": 1, "a.xml": voc(("gun", 9, 9, 30, 30))})
    ledger = project.ledger("xray").read_bytes()
    assert cli("add", "xray", delivery).status == 0
    changes = differences(cli, "xray@HEAD")
    assert (changes.keys(), changes["added"]) == ({"added", "classes"}, ["added-002/a.jpg"])
    assert project.ledger("xray").read_bytes() == ledger

    commit(project)  # Its dvc.lock still describes the commit before.
    assert differences(cli, "xray@HEAD~1", "xray@HEAD") == changes
    assert differences(cli, "xray@HEAD") == {}
    with editing(project) as params:
        params["datasets"]["xray"]["ingest"]["context"] = ["scissors"]
    assert differences(cli, "xray@HEAD") == {"context": {"was": [], "now": ["scissors"]}}
