"""Keeps what deployments did on a git branch of their own, `threatscope/BRANCH`. The team's branch is never changed."""

from pathlib import Path

from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.core.files import write_atomically
from threatscope.orchestration.git import THREATSCOPE_IDENTITY, GitError, git, try_git, uncommitted_files
from threatscope.orchestration.origin import Origin, require_committed

# How to merge the files that both branches write. Keeping our side of the first two is safe, because DVC reruns
# whatever they describe wrongly.
_MERGE_RULES = b"dvc.lock merge=ours\n.threatscope/code/** merge=ours\n.gitignore merge=union\n"


def check_out_results(origin: Origin, clone: Path) -> None:
    """Bring a worker's clone to the last results, with the team's branch merged in. The clone is made if need be.

    Whatever an earlier run left uncommitted is discarded, apart from the files that git ignores.
    """
    if (Path(origin.url) / ".git").exists():  # The origin is a user's own folder.
        require_committed(Path(origin.url))
    _initialise(clone)
    git(clone, "fetch", "--quiet", "--prune", "--", origin.url, "+refs/heads/*:refs/remotes/origin/*")
    git(clone, "checkout", "--quiet", "--force", "-B", origin.results_branch, _last_results_commit(origin, clone))
    # One pass is not enough: it removes a failed run's .gitignore, and only then does git see the files that it hid.
    while git(clone, "clean", "--force", "-d"):
        pass
    _merge_team_branch(origin, clone)


def push_results(origin: Origin, clone: Path, message: str) -> bool:
    """Commit the clone's changes and push them to the results branch. Return whether there was anything to push.

    The push is never forced, so if two runs overlap, the later one fails.
    """
    git(clone, "add", "--all")
    if uncommitted_files(clone):
        git(clone, "commit", "--quiet", "--message", message, identity=THREATSCOPE_IDENTITY)
    if git(clone, "rev-parse", "HEAD") == _last_results_commit(origin, clone):
        return False
    git(clone, "push", "--quiet", "--", origin.url, f"HEAD:refs/heads/{origin.results_branch}")
    return True


def _initialise(clone: Path) -> None:
    clone.mkdir(parents=True, exist_ok=True)
    git(clone, "init", "--quiet")
    (clone / ".git" / "index.lock").unlink(missing_ok=True)  # A killed run may have left it.
    write_atomically(clone / ".git" / "info" / "attributes", _MERGE_RULES)
    git(clone, "config", "merge.ours.driver", "true")


def _merge_team_branch(origin: Origin, clone: Path) -> None:
    try:
        git(clone, "merge", "--quiet", "--no-edit", f"origin/{origin.branch}", identity=THREATSCOPE_IDENTITY)
    except GitError:
        conflicts = git(clone, "diff", "--name-only", "--diff-filter=U").splitlines()
        if not conflicts:
            raise
        raise ThreatscopeError(
            f"{origin.branch} and {origin.results_branch} have both changed {format_list(conflicts)}. "
            f"Merge {origin.results_branch} into {origin.branch}, and push."
        ) from None


def _last_results_commit(origin: Origin, clone: Path) -> str:
    """Return the head of the results branch, or of the team's branch if there are no results yet."""
    results = try_git(clone, "rev-parse", "--verify", f"origin/{origin.results_branch}")
    return results or git(clone, "rev-parse", "--verify", f"origin/{origin.branch}")
