"""Brings a project's flows over to this version, by a three-way merge of the old template, the new one and theirs."""

import difflib
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.upgrade.flow_source import find_faults, rewrite_imports

_MOST_CONFLICTS = 127  # `git merge-file` exits with the number of conflicts, and with more than this on an error.


class Edit(NamedTuple):
    """One run of lines that the user changed in the old template."""

    start: int  # The index of its first line in the old template.
    removed: list[str]
    added: list[str]

    def as_diff(self) -> list[str]:
        """Return the edit as the lines of a diff."""
        return [f"- {line.rstrip()}" for line in self.removed] + [f"+ {line.rstrip()}" for line in self.added]


def merge_flow(users: str, old_template: str, new_template: str) -> tuple[str, list[Edit]]:
    """Return the new template with the user's edits in it, and the edits that could not be kept.

    An edit is lost if the new template changes the same lines, or if the flow could not run with it.
    """
    waiting = _find_edits(old_template, users)
    if _size(_find_edits(new_template, users)) < _size(waiting):
        return users, []  # The file was made from the new template, or has been upgraded already.
    if merged := _try_edits(waiting, old_template, new_template):
        return merged, []

    # Edits are tried one by one, so that a lost one does not take the others with it. An edit may use a name that a
    # later edit defines, so those that fail are tried again until no more succeed.
    kept: list[Edit] = []
    while True:
        lost = []
        for edit in waiting:
            if _try_edits([*kept, edit], old_template, new_template):
                kept.append(edit)
            else:
                lost.append(edit)
        if len(lost) == len(waiting):
            return _try_edits(kept, old_template, new_template) or new_template, lost
        waiting = lost


def _find_edits(template: str, users: str) -> list[Edit]:
    template_lines = template.splitlines(keepends=True)
    user_lines = users.splitlines(keepends=True)
    opcodes = difflib.SequenceMatcher(None, template_lines, user_lines, autojunk=False).get_opcodes()
    return [
        Edit(start, template_lines[start:end], user_lines[user_start:user_end])
        for kind, start, end, user_start, user_end in opcodes
        if kind != "equal"
    ]


def _size(edits: list[Edit]) -> int:
    return sum(len(edit.removed) + len(edit.added) for edit in edits)


def _try_edits(edits: list[Edit], old_template: str, new_template: str) -> str | None:
    """Return the new template with `edits` in it, or None if they conflict with it or leave a flow that cannot run."""
    lines = old_template.splitlines(keepends=True)
    for edit in sorted(edits, reverse=True):
        lines[edit.start : edit.start + len(edit.removed)] = edit.added
    with tempfile.TemporaryDirectory() as scratch:
        versions = {"users": "".join(lines), "old": old_template, "new": new_template}
        for name, text in versions.items():
            Path(scratch, name).write_text(text, encoding="utf-8")
        git = subprocess.run(
            ["git", "merge-file", "--stdout", *versions], cwd=scratch, capture_output=True, check=False
        )
    if not 0 <= git.returncode <= _MOST_CONFLICTS:
        raise ThreatscopeError(f"git could not merge a flow: {git.stderr.decode(errors='replace').strip()}")
    merged = rewrite_imports(git.stdout.decode())
    return None if git.returncode or find_faults(merged) else merged
