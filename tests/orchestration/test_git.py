from threatscope.orchestration.git import commit_as_user, git, uncommitted_files

from builders import write


def test_a_commit_needs_no_identity_and_keeps_the_users(repository, monkeypatch):
    for scope in ("GLOBAL", "SYSTEM"):
        monkeypatch.setenv(f"GIT_CONFIG_{scope}", "/dev/null")
    git(repository, "config", "user.useConfigOnly", "true")
    commit_as_user(write(repository, {"params.yaml": "a: 2"}), "Without", "params.yaml")
    git(repository, "config", "user.name", "Test")
    git(repository, "config", "user.email", "test@example.com")
    commit_as_user(write(repository, {"params.yaml": "a: 3"}), "With", "params.yaml")
    assert git(repository, "log", "-2", "--format=%an").split() == ["Test", "threatscope"]


def test_uncommitted_files_are_listed_by_their_real_names(repository):
    write(repository, {"params.yaml": "a: 2", "flows/étude à deux.py": ""})
    git(repository, "mv", "dvc.lock", "renamed.lock")
    assert sorted(uncommitted_files(repository)) == ["dvc.lock", "flows/étude à deux.py", "params.yaml", "renamed.lock"]
    assert uncommitted_files(repository, "flows") == ["flows/étude à deux.py"]
