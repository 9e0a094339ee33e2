import pytest

from threatscope.orchestration.git import git

from builders import write
from projects import command


@pytest.fixture
def commit():
    """Writes files into a repository, and commits them."""

    def write_and_commit(folder, files):
        git(write(folder, files), "add", "--all")
        command(folder, "git", "commit", "--message", "Change")

    return write_and_commit


@pytest.fixture
def repository(tmp_path, commit):
    """The folder of a git repository on `main`, with a params.yaml whose two settings lie far enough apart to merge."""
    git(tmp_path, "init", "--quiet", "--initial-branch=main", "origin")
    commit(tmp_path / "origin", {"params.yaml": "a: 1\n\n\n\nb: 1\n", "dvc.lock": "first\n"})
    return tmp_path / "origin"
