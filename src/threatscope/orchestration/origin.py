"""The git repository and branch that deployments run, and the checks that nothing of the user's is missing there."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.orchestration.git import git, try_git, uncommitted_files
from threatscope.pipeline.dvc import repository
from threatscope.pipeline.user_parts import project_files_of

# The files that decide a run's result. dvc.lock is not among them, because it only records one.
_RUN_INPUTS = (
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


@dataclass(frozen=True)
class Origin:
    """Where CPU workers get the project from: a git address or a folder, and the team's branch in it."""

    url: str
    branch: str

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Return the repository's `origin` and current branch. Without an origin, workers clone the folder itself."""
        url = try_git(folder, "remote", "get-url", "origin") or str(folder)
        if _holds_credentials(url):
            raise ThreatscopeError(
                "The address of git's origin holds credentials, which Prefect would store and log. "
                "Take them out, and give workers an SSH key or a git credential helper."
            )
        branch = git(folder, "branch", "--show-current")
        if not branch or not try_git(folder, "rev-parse", "--verify", "HEAD"):
            raise ThreatscopeError("Deployments run a git branch, and the project is on none. Commit it to a branch.")
        if (folder / url).is_dir():  # A relative path would mean something else on a worker.
            url = str((folder / url).resolve())
        return cls(url, branch)

    @property
    def results_branch(self) -> str:
        """The branch on which deployments record what they did."""
        return f"threatscope/{self.branch}"

    def is_folder(self, folder: Path) -> bool:
        """Return whether workers clone `folder` itself, so that there is nowhere to push to."""
        return self.url == str(folder.resolve())


def deployed_from() -> dict[str, str]:
    """Return the `url` and the `branch` that deployments clone. This is the build step of prefect.yaml.

    It raises an error if the current project has changes that are not committed and pushed.
    """
    origin = require_pushed(ProjectPaths.current())
    return {"url": origin.url, "branch": origin.branch}


def require_pushed(project: ProjectPaths, except_files: Collection[str] = ()) -> Origin:
    """Return the project's origin, or raise an error if a deployment would miss some of the user's changes.

    Settings and code must be committed and pushed, and the raw data must be what DVC has recorded.
    """
    origin = Origin.from_folder(project.root)
    require_committed(project.root, except_files)
    if edited := _edited_datasets(project):
        raise ThreatscopeError(
            f"The data differs from what {format_list(edited)} records, and deployments use that. "
            "Run `dvc commit` and commit, to keep your changes; or `dvc pull`, to drop them."
        )
    if not origin.is_folder(project.root):
        git(project.root, "fetch", "--quiet", "origin")
        commits_ahead = try_git(project.root, "rev-list", "--count", f"origin/{origin.branch}..HEAD")
        if commits_ahead != "0":
            raise ThreatscopeError(f"Deployments run origin's {origin.branch}, which lacks your commits. Push them.")
    return origin


def require_committed(folder: Path, except_files: Collection[str] = ()) -> None:
    """Raise an error if a file that decides a run's result has uncommitted changes."""
    uncommitted = uncommitted_files(folder, *_RUN_INPUTS, *_part_files(folder))
    changed = [path for path in uncommitted if path not in except_files]
    if changed:
        raise ThreatscopeError(
            f"Deployments run what is in git, and {folder} has uncommitted changes: {format_list(changed, 5)}. "
            "Commit them, or run `python flows/pipeline.py` there, which takes them along."
        )


def _part_files(folder: Path) -> list[str]:
    """Return the files of the networks, augmentations and metrics that the project's params.yaml names."""
    try:
        return project_files_of(load_params(ProjectPaths(folder).params))
    except (ThreatscopeError, FileNotFoundError):  # `prepare` reports faulty settings, with their own message.
        return []


def _holds_credentials(url: str) -> bool:
    """An SSH address needs its user name, but a user name in an HTTP address is often a token."""
    parts = urlsplit(url)
    return bool(parts.password or (parts.username and parts.scheme.startswith("http")))


def _edited_datasets(project: ProjectPaths) -> list[str]:
    """Return the .dvc files whose data is here and has another hash. Data that was never pulled is not edited."""
    with repository(project) as repo:
        return [
            project.relative(Path(stage.path))
            for stage in repo.index.stages
            if stage.is_data_source and any(out.exists and out.changed_checksum() for out in stage.outs)
        ]
