"""Brings a project's flows over to this version, by a three-way merge of the old template, the new one and theirs."""

import difflib
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.upgrade.flow_faults import find_faults, undefined_names
from threatscope.pipeline.upgrade.flow_source import (
    add_imports,
    differs_only_in_format,
    import_lines,
    rewrite_imports,
    top_level_imports,
)

_MOST_CONFLICTS = 127  # `git merge-file` exits with the number of conflicts, and with more than this on an error.


class Edit(NamedTuple):
    """One run of lines that the user changed in the old template."""

    start: int  # The index of its first line in the old template.
    removed: list[str]
    added: list[str]

    def as_diff(self) -> list[str]:
        """Return the edit as the lines of a diff."""
        return [f"- {line.rstrip()}" for line in self.removed] + [f"+ {line.rstrip()}" for line in self.added]


class FlowMerge:
    """The user's copy of an old template, and the new template that takes its place. All three are valid Python.

    Imports are merged by name and not by line, because the new template rewrites all of its own.
    """

    def __init__(self, users: str, old_template: str, new_template: str) -> None:
        self._users = users
        self._old = old_template
        self._new = new_template
        self._imports = top_level_imports(rewrite_imports(users))
        old_names = top_level_imports(old_template)
        added = {name: statement for name, statement in self._imports.items() if name not in old_names}
        self._dead_imports = [statement for statement in added.values() if find_faults(statement)]
        self._added_names = {name for name, statement in added.items() if statement not in self._dead_imports}

    def run(self) -> tuple[str, list[Edit]]:
        """Return the new template with the user's edits in it, and the edits that could not be kept.

        An edit is lost if the new template changes the same lines, or if the flow could not run with it.
        """
        lost_imports = [Edit(0, [], [statement]) for statement in self._dead_imports]
        waiting = self._find_edits()
        if merged := self._try_edits(waiting):
            return merged, lost_imports

        # Edits are tried one by one, so that a lost one does not take the others with it. An edit may use a name that
        # a later edit defines, so those that fail are tried again until no more succeed.
        kept: list[Edit] = []
        while True:
            lost = []
            for edit in waiting:
                if self._try_edits([*kept, edit]):
                    kept.append(edit)
                else:
                    lost.append(edit)
            if len(lost) == len(waiting):
                return self._try_edits(kept) or self._new, lost_imports + lost
            waiting = lost

    def _find_edits(self) -> list[Edit]:
        """Return the user's edits, without those that only change imports or the formatting."""
        if differs_only_in_format(self._users, self._old):
            return []
        old_lines = self._old.splitlines(keepends=True)
        user_lines = self._users.splitlines(keepends=True)
        old_imports = import_lines(self._old)
        user_imports = import_lines(self._users)
        edits = []
        matcher = difflib.SequenceMatcher(None, old_lines, user_lines, autojunk=False)
        for kind, start, end, user_start, user_end in matcher.get_opcodes():
            edit = Edit(start, old_lines[start:end], user_lines[user_start:user_end])
            only_imports = old_imports >= set(range(start, end)) and user_imports >= set(range(user_start, user_end))
            if kind != "equal" and not only_imports and not differs_only_in_format(self._apply([edit]), self._old):
                edits.append(edit)
        return edits

    def _apply(self, edits: list[Edit]) -> str:
        lines = self._old.splitlines(keepends=True)
        for edit in sorted(edits, reverse=True):
            lines[edit.start : edit.start + len(edit.removed)] = edit.added
        return "".join(lines)

    def _try_edits(self, edits: list[Edit]) -> str | None:
        """Return the new template with `edits`, or None if they conflict with it or leave a flow that cannot run."""
        merged = _merge_with_git(self._apply(edits), self._old, self._new)
        if merged is None:
            return None
        try:
            merged = rewrite_imports(merged)
            wanted = (self._added_names | undefined_names(merged)) - top_level_imports(merged).keys()
        except SyntaxError:
            return None
        merged = add_imports(merged, [statement for name, statement in self._imports.items() if name in wanted])
        return None if find_faults(merged) else merged


def _merge_with_git(users: str, old_template: str, new_template: str) -> str | None:
    """Return the three-way merge, or None if it has a conflict."""
    versions = {"users": users, "old": old_template, "new": new_template}
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in versions.items():
            Path(scratch, name).write_text(text, encoding="utf-8")
        command = ["git", "merge-file", "--stdout", *versions]
        git = subprocess.run(command, cwd=scratch, capture_output=True, check=False)
    if not 0 <= git.returncode <= _MOST_CONFLICTS:
        raise ThreatscopeError(f"git could not merge a flow: {git.stderr.decode(errors='replace').strip()}")
    return None if git.returncode else git.stdout.decode()
