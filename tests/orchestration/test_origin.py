import shutil

import pytest
from dvc.repo import Repo

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.git import git
from threatscope.orchestration.origin import Origin, require_committed, require_pushed

from builders import write
from projects import editing


def test_credentials_in_gits_address_are_refused_and_not_shown(repository):
    git(repository, "remote", "add", "origin", "https://a-token@git.test/team.git")
    with pytest.raises(ThreatscopeError, match="holds credentials") as refusal:
        Origin.from_folder(repository)
    assert "a-token" not in str(refusal.value)


def test_edited_data_and_unpushed_commits_are_refused_but_data_that_was_never_pulled_is_not(
    repository, commit, tmp_path
):
    project = ProjectPaths(repository)
    git(repository, "rm", "--quiet", "dvc.lock")
    with Repo.init(str(repository)) as repo:
        repo.add(str(write(project.raw("xray"), {"a.txt": "first"})))
    commit(repository, {})
    git(tmp_path, "clone", "--quiet", "--bare", "origin", "shared.git")
    git(repository, "remote", "add", "origin", "../shared.git")
    assert require_pushed(project) == Origin(str((tmp_path / "shared.git").resolve()), "main")

    write(project.raw("xray"), {"a.txt": "edited"})
    with pytest.raises(ThreatscopeError, match=r"differs from what data/raw/xray\.dvc records"):
        require_pushed(project)
    shutil.rmtree(repository / ".dvc" / "cache")
    with pytest.raises(ThreatscopeError, match=r"differs from what data/raw/xray\.dvc records"):
        require_pushed(project)
    shutil.rmtree(project.raw("xray"))
    require_pushed(project)

    commit(repository, {"params.yaml": "a: 2"})
    with pytest.raises(ThreatscopeError, match="lacks your commits"):
        require_pushed(project)


def test_uncommitted_code_of_a_users_own_part_is_refused_but_an_unrelated_script_is_not(
    repository, commit, pytestconfig
):
    project = ProjectPaths(repository)
    shutil.copyfile(pytestconfig.rootpath / "params.yaml", project.params)
    with editing(project) as params:
        params["models"]["gema"]["train"]["augmentation"] = "parts.flips:flip"
    commit(repository, {"parts/flips.py": "from parts import odds\ndef flip(): ...\n", "parts/odds.py": "HALF = 0.5\n"})
    write(repository, {"scratch.py": ""})
    require_committed(repository)
    write(repository, {"parts/odds.py": "HALF = 0.4\n"})
    with pytest.raises(ThreatscopeError, match=r"uncommitted changes: parts/odds\.py\."):
        require_committed(repository)
