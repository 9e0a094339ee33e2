"""Runs git without prompts, and keeps credentials out of its errors."""

import os
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path

from threatscope.core.errors import ThreatscopeError, without_credentials

_EMAIL = f"threatscope@{socket.gethostname()}"
# The variables with which git commits as threatscope, and not as the machine's user.
THREATSCOPE_IDENTITY = {
    "GIT_AUTHOR_NAME": "threatscope",
    "GIT_AUTHOR_EMAIL": _EMAIL,
    "GIT_COMMITTER_NAME": "threatscope",
    "GIT_COMMITTER_EMAIL": _EMAIL,
}


class GitError(ThreatscopeError):
    """A git command exited with a status other than 0."""


def git(folder: Path, *arguments: str, identity: Mapping[str, str] | None = None) -> str:
    """Run git in `folder`, and return its standard output. `identity` has the variables that say who commits."""
    environment = {**os.environ, **(identity or {}), "GIT_TERMINAL_PROMPT": "0"}
    done = subprocess.run(["git", *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        message = without_credentials((done.stderr or done.stdout).strip())
        raise GitError(f"git {arguments[0]} failed in {folder}: {message}")
    return done.stdout.rstrip()


def try_git(folder: Path, *arguments: str) -> str | None:
    """Run git in `folder`, and return its standard output, or None if it fails."""
    try:
        return git(folder, *arguments)
    except GitError:
        return None


def uncommitted_files(folder: Path, *pathspecs: str) -> list[str]:
    """Return the changed and untracked files that match `pathspecs`, or all of them."""
    # With -z, git ends each entry with a zero byte and quotes no name. An entry is two letters, a space and the path.
    status = git(folder, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--", *pathspecs)
    return [entry[3:] for entry in status.split("\0") if entry]


def commit_as_user(folder: Path, message: str, *paths: str) -> None:
    """Commit `paths` as git's configured user, or as threatscope if git knows no user."""
    has_user = try_git(folder, "var", "GIT_AUTHOR_IDENT") is not None
    git(folder, "commit", "--quiet", "--message", message, *paths, identity=None if has_user else THREATSCOPE_IDENTITY)
