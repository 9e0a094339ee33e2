"""Where deployments get the project from, and the branch on which they record what they did."""

import os
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError, format_list, without_credentials
from threatscope.core.files import write_atomically
from threatscope.pipeline.dvc import repository

# What decides a run's result. dvc.lock only records one.
_INPUTS = (
    "params.yaml",
    "dvc.yaml",
    "prefect.yaml",
    "flows",
    "src",
    "data/raw",
    ".dvc",
    ".dvcignore",
    "*.dvc",
    "*.pt",
    "*.safetensors",
)
# DVC works out again whatever the first two get wrong.
_MERGING = b"dvc.lock merge=ours\n.threatscope/code/* merge=ours\n.gitignore merge=union\n"
_OURSELVES = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "threatscope"), ("EMAIL", f"threatscope@{socket.gethostname()}"))
}


def git(folder: Path, *arguments: str, check: bool = True, who: Mapping[str, str] = {}) -> str:
    environment = {**os.environ, **who, "GIT_TERMINAL_PROMPT": "0"}
    done = subprocess.run(["git", *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode and check:
        said = without_credentials((done.stderr or done.stdout).strip())
        raise ThreatscopeError(f"git {arguments[0]} failed in {folder}: {said}")
    return "" if done.returncode else done.stdout.rstrip()


def commit_as_user(folder: Path, message: str, *paths: str) -> None:
    """Or as threatscope, if git knows no user."""
    who = {} if git(folder, "var", "GIT_AUTHOR_IDENT", check=False) else _OURSELVES
    git(folder, "commit", "--quiet", "--message", message, *paths, who=who)


@dataclass(frozen=True)
class Origin:
    url: str
    branch: str

    @classmethod
    def of(cls, folder: Path) -> "Origin":
        """A repository's `origin`. Without one, the folder itself serves the workers on this machine."""
        url = git(folder, "remote", "get-url", "origin", check=False) or str(folder)
        if (parts := urlsplit(url)).password or (parts.username and parts.scheme.startswith("http")):
            raise ThreatscopeError(
                "The address of git's origin holds credentials, which Prefect would store and log. "
                "Take them out, and give workers an SSH key or a git credential helper."
            )
        branch = git(folder, "branch", "--show-current")
        if not branch or not git(folder, "rev-parse", "--verify", "HEAD", check=False):
            raise ThreatscopeError("Deployments run a git branch, and the project is on none. Commit it to a branch.")
        return cls(str((folder / url).resolve()) if (folder / url).is_dir() else url, branch)

    @property
    def results(self) -> str:
        return f"threatscope/{self.branch}"


def refuse_uncommitted(folder: Path, *but: str) -> None:
    lines = git(folder, "status", "--porcelain", "--", *_INPUTS).splitlines()
    if changed := [line[3:] for line in lines if line[3:] not in but]:
        raise ThreatscopeError(
            f"Deployments run what is in git, and {folder} has uncommitted changes: {format_list(changed, 5)}. "
            "Commit them, or run `python flows/pipeline.py` there, which takes them along."
        )


def refuse_unshared(project: ProjectPaths, *but: str) -> Origin:
    """Deployments would ignore whatever is not committed, added to DVC and pushed."""
    origin, folder = Origin.of(project.root), project.root
    refuse_uncommitted(folder, *but)
    with repository(project) as repo:
        tracked = [stage.path for stage in repo.index.stages if stage.is_data_source]
        edited = [
            name for name, state in (repo.status(tracked) if tracked else {}).items() if "'modified'" in str(state)
        ]
    if edited:
        raise ThreatscopeError(
            f"The data differs from what {format_list(edited)} records, and deployments use that. "
            "Run `dvc commit` and commit, to keep your changes; or `dvc pull`, to drop them."
        )
    if origin.url != str(folder.resolve()):
        git(folder, "fetch", "--quiet", "origin")
        if git(folder, "rev-list", "--count", f"origin/{origin.branch}..HEAD", check=False) != "0":
            raise ThreatscopeError(f"Deployments run origin's {origin.branch}, which lacks your commits. Push them.")
    return origin


def deployed_from() -> dict[str, str]:
    """The build step of prefect.yaml."""
    origin = refuse_unshared(ProjectPaths.current())
    return {"url": origin.url, "branch": origin.branch}


def check_out(origin: Origin, folder: Path) -> None:
    """Bring a worker's own clone to the last results, with the team's branch merged in. It keeps nothing else."""
    if (Path(origin.url) / ".git").exists():
        refuse_uncommitted(Path(origin.url))
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "--quiet")
    (folder / ".git" / "index.lock").unlink(missing_ok=True)  # A killed run's.
    write_atomically(folder / ".git" / "info" / "attributes", _MERGING)
    git(folder, "config", "merge.ours.driver", "true")
    git(folder, "fetch", "--quiet", "--prune", "--", origin.url, "+refs/heads/*:refs/remotes/origin/*")
    git(folder, "checkout", "--quiet", "--force", "-B", origin.results, _last(origin, folder))
    # Again and again: a failed run's .gitignore goes first, and only then does git see the outputs that it hid.
    while git(folder, "clean", "--force", "-d"):
        pass
    try:
        git(folder, "merge", "--quiet", "--no-edit", f"origin/{origin.branch}", who=_OURSELVES)
    except ThreatscopeError:
        if not (both := git(folder, "diff", "--name-only", "--diff-filter=U").splitlines()):
            raise
        raise ThreatscopeError(
            f"{origin.branch} and {origin.results} have both changed {format_list(both)}. "
            f"Merge {origin.results} into {origin.branch}, and push."
        ) from None


def record(origin: Origin, folder: Path, message: str) -> bool:
    """Whether there was anything to record. The push is never forced, so of two runs at once the later fails."""
    git(folder, "add", "--all")
    if git(folder, "status", "--porcelain"):
        git(folder, "commit", "--quiet", "--message", message, who=_OURSELVES)
    if git(folder, "rev-parse", "HEAD") == _last(origin, folder):
        return False
    git(folder, "push", "--quiet", "--", origin.url, f"HEAD:refs/heads/{origin.results}")
    return True


def _last(origin: Origin, folder: Path) -> str:
    results = git(folder, "rev-parse", "--verify", f"origin/{origin.results}", check=False)
    return results or git(folder, "rev-parse", "--verify", f"origin/{origin.branch}")
