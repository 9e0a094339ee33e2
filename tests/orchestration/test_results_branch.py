import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.git import git
from threatscope.orchestration.origin import Origin
from threatscope.orchestration.results_branch import check_out_results, push_results

from builders import write


@pytest.fixture
def origin(repository):
    return Origin.from_folder(repository)


def run_and_push(origin, clone, files):
    check_out_results(origin, clone)
    return push_results(origin, write(clone, files), "Retrain")


def test_a_run_that_changes_nothing_records_nothing(origin, tmp_path):
    assert not run_and_push(origin, tmp_path / "worker", {})


def test_results_build_on_each_other_and_on_the_teams_branch_which_is_never_changed(
    origin, repository, commit, tmp_path
):
    assert run_and_push(origin, tmp_path / "first", {"params.yaml": "a: 2\n\n\n\nb: 1\n", "dvc.lock": "worker's\n"})
    commit(repository, {"params.yaml": "a: 1\n\n\n\nb: 2\n", "dvc.lock": "user's\n"})
    check_out_results(origin, tmp_path / "second")
    assert (tmp_path / "second" / "params.yaml").read_text() == "a: 2\n\n\n\nb: 2\n"
    assert (tmp_path / "second" / "dvc.lock").read_text() == "worker's\n"
    assert git(repository, "rev-list", "--count", "main") == "2"


def test_what_a_failed_run_left_is_removed_even_behind_its_own_gitignore(origin, tmp_path):
    clone = tmp_path / "worker"
    check_out_results(origin, clone)
    check_out_results(origin, write(clone, {"runs/.gitignore": "/gema", "runs/gema/left by a failure": ""}))
    assert not (clone / "runs").exists()


def test_of_two_runs_at_once_the_later_fails(origin, repository, tmp_path):
    check_out_results(origin, tmp_path / "slow")
    assert run_and_push(origin, tmp_path / "quick", {"dvc.lock": "sooner\n"})
    with pytest.raises(ThreatscopeError, match="git push failed"):
        push_results(origin, write(tmp_path / "slow", {"dvc.lock": "later\n"}), "Later")
    assert git(repository, "show", "threatscope/main:dvc.lock") == "sooner"


def test_a_conflict_with_the_teams_branch_names_the_file(origin, repository, commit, tmp_path):
    run_and_push(origin, tmp_path / "worker", {"params.yaml": "a: 2\n\n\n\nb: 1\n"})
    commit(repository, {"params.yaml": "a: 3\n\n\n\nb: 1\n"})
    with pytest.raises(ThreatscopeError, match=r"have both changed params\.yaml"):
        check_out_results(origin, tmp_path / "worker")


def test_a_users_folder_with_uncommitted_changes_is_not_cloned(origin, repository, tmp_path):
    write(repository, {"params.yaml": "a: 9\n"})
    with pytest.raises(ThreatscopeError, match=r"uncommitted changes: params\.yaml"):
        check_out_results(origin, tmp_path / "worker")
