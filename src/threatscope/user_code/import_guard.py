"""Refuses Python files that a user's part brings in, but that neither its hash nor a library's version covers.

An edit to such a file would change results under the same hash, and workers and `restore` would lack the file. Reading
`import` statements cannot find them all, so an audit hook sees each file just before Python runs it. The hook stays
for the life of the process, because a part's functions may import at any time.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from inspect import getattr_static, getmembers_static
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from threatscope.config.parts import Part
from threatscope.core.errors import ThreatscopeError
from threatscope.user_code.installed import is_installed, is_standard_library
from threatscope.user_code.sources import PartSources, find_module


@dataclass
class ImportGuard:
    """Holds one part to the files that its hash covers."""

    part: Part
    sources: PartSources
    refusal: ThreatscopeError | None = None  # Kept because the user's code may catch the error.

    def start(self) -> None:
        """From here on, raise an error in the part's code when it is about to run a file that is not covered."""
        _guards_by_file().update({str(file): self for file in self.sources.files.values()})

    def check_loaded(self) -> None:
        """Raise an error if the imported part was refused a file, or uses one that the hook had no chance to see.

        Those are modules that the process had loaded before, and those that a function will import later.
        """
        if self.refusal:
            raise self.refusal
        for library in self.sources.libraries:
            if library in sys.modules:
                self._check_module(sys.modules[library])
            elif (spec := find_module(library, self.part.folder)) and spec.has_location and spec.origin:
                self.check_file(Path(spec.origin))
        for name in self.sources.files.keys() & sys.modules.keys():
            for _, value in getmembers_static(sys.modules[name]):
                self._check_module(value)

    def check_file(self, file: Path, importer: FrameType | None = None) -> None:
        """Raise an error unless `file` is one of the part's files, or is installed. `importer` is the user's frame."""
        if is_installed(file, self.part.folder):
            return
        file = file.resolve()
        if file in {covered.resolve() for covered in self.sources.files.values()}:
            return
        problem = f"it loads {file}, which its hash does not cover, so an edit to that file would go unseen."
        folder = self.part.folder.resolve()
        if file.is_relative_to(folder):
            module = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
            advice = f"Import it with a plain statement, by its path from the project's folder: `import {module}`."
        else:
            advice = "Move it into the project and use a plain `import`, or install it with `pip install FOLDER`."
        place = (Path(importer.f_code.co_filename), importer.f_lineno) if importer else (None, None)
        self.refusal = self.part.error(f"{problem} {advice}", *place)
        raise self.refusal

    def _check_module(self, value: Any) -> None:
        # Statically, because some of torch's modules make up an answer for any attribute.
        filename = getattr_static(value, "__file__", None) if isinstance(value, ModuleType) else None
        if filename and Path(filename).is_file():
            self.check_file(Path(filename))


@cache
def _guards_by_file() -> dict[str, ImportGuard]:
    """Return the guard of each file that has been loaded as part of a part. The first call installs the hook."""
    guards: dict[str, ImportGuard] = {}

    def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and isinstance(arguments[0], CodeType):
            _check_before_running(arguments[0].co_filename, sys._getframe().f_back, guards)

    sys.addaudithook(on_audit_event)
    return guards


def _check_before_running(filename: str, caller: FrameType | None, guards: dict[str, ImportGuard]) -> None:
    """Check a file that is about to run, if a part's code has asked for it."""
    frames_between: list[FrameType] = []
    for frame in _frames_outwards(caller):
        if guard := guards.get(frame.f_code.co_filename):
            file = Path(filename)
            if filename.startswith("<") or not file.is_file() or is_installed(file, guard.part.folder):
                return
            # A library may run files that it has written itself, as torch does in a temporary folder.
            is_direct = all(is_standard_library(between.f_code.co_filename) for between in frames_between)
            if is_direct or file.resolve().is_relative_to(guard.part.folder.resolve()):
                guard.check_file(file, frame)
            return
        frames_between.append(frame)


def _frames_outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
