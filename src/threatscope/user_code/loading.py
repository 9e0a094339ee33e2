"""The one loader of users' networks, augmentations and metrics, and the wording of the errors that they raise."""

import importlib
import inspect
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from threatscope.config.parts import Part
from threatscope.core.errors import ThreatscopeError
from threatscope.user_code.import_guard import ImportGuard
from threatscope.user_code.installed import is_installed
from threatscope.user_code.sources import place_of_definition, read_sources

Contents = dict[str, tuple[Path, bytes]]  # By module name: its file, and that file's bytes.

MAX_MESSAGE_CHARACTERS = 400  # Of an exception's own text. torch's can fill a screen.
# Two attributes that tell what was loaded: a module's own entry of `Contents`, and all entries of a part's module.
_LOADED_FROM = "_threatscope_loaded_from"
_NEEDS = "_threatscope_needs"


def load_part(part: Part) -> Any:
    """Import and return the object that a part names, as its files are at this moment.

    A part is refused, here or when it is called, if it brings in a Python file that its hash does not cover.
    """
    sources = read_sources(part)
    contents = {name: (file, file.read_bytes()) for name, file in sources.files.items()}
    guard = ImportGuard(part, sources)
    guard.start()
    module_name, name = part.module_and_name
    with explain_errors(part), _importing_from(part.folder, sources.sibling_folders):
        _forget_outdated_modules(module_name, contents)
        module = importlib.import_module(module_name)
        # A module that is imported only inside a function is loaded now too, while the project can be imported from.
        for other_name, content in contents.items():
            setattr(importlib.import_module(other_name), _LOADED_FROM, content)
        guard.check_loaded()
        setattr(module, _NEEDS, contents)
        return getattr(module, name)


def definition_error(part: Part, problem: str) -> ThreatscopeError:
    """Return an error about the object that a part names, with the file and the line where it is defined."""
    return part.error(problem, *place_of_definition(part))


def check_call(part: Part, function: Callable[..., Any], inputs: tuple[str, ...]) -> None:
    """Raise an error unless `function` can be called with the values named by `inputs`, and the part's arguments."""
    if problem := call_problem(part, function, inputs):
        call = ", ".join([*inputs, *(f"{name}=..." for name in part.arguments)])
        raise definition_error(part, f"it is called with ({call}), but that does not fit: {problem}.")


def call_problem(part: Part, function: Callable[..., Any], inputs: tuple[str, ...]) -> str | None:
    """Return why the call of `check_call` would fail, or None if it would not."""
    try:
        inspect.signature(function).bind(*inputs, **part.arguments)
    except TypeError as error:
        return str(error)
    return None


@contextmanager
def explain_errors(
    part: Part | None, only_in_its_files: bool = False, unless: type[Exception] = ThreatscopeError
) -> Iterator[None]:
    """Turn an exception in the block into an error that names the part's setting, and the user's file and line.

    With `only_in_its_files`, an exception that did not pass through the part's files is left as it is. So is one of
    the type `unless`.
    """
    try:
        yield
    except (ThreatscopeError, unless):
        raise
    except Exception as error:
        if part is None:
            raise
        files = set(read_sources(part).files.values())
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in files]
        problem = f"{type(error).__name__}: {textwrap.shorten(str(error), MAX_MESSAGE_CHARACTERS)}"
        if frames:
            raise part.error(problem, Path(frames[-1].filename), frames[-1].lineno) from error
        if only_in_its_files:
            raise
        raise definition_error(part, problem) from error


@contextmanager
def _importing_from(folder: Path, sibling_folders: tuple[Path, ...]) -> Iterator[None]:
    """Put `folder` first on the import path, and `sibling_folders` last, for the block alone.

    What the user's code adds to the path is taken off too, so that it shadows nothing afterwards, and so that no
    part's hash depends on which part was loaded before.
    """
    path_before = list(sys.path)
    wrote_no_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python would trust its cache after an edit of the same size in the same second.
    sys.path[:] = [str(folder), *path_before, *map(str, sibling_folders)]
    importlib.invalidate_caches()
    try:
        yield
    finally:
        added = [entry for entry in sys.path if entry not in path_before and entry != str(folder)]
        added_by_libraries = [entry for entry in added if is_installed(Path(entry), folder)]
        sys.path[:] = path_before + added_by_libraries
        sys.dont_write_bytecode = wrote_no_bytecode


def _forget_outdated_modules(module_name: str, contents: Contents) -> None:
    """Unload the user's packages if a file has changed since it was imported, or is another project's.

    Otherwise a notebook would run the old code under the new code's hash. `contents` is all that `module_name` needs.
    """
    packages = {name.partition(".")[0] for name in contents}
    is_outdated = module_name in sys.modules and getattr(sys.modules[module_name], _NEEDS, None) != contents
    for name in (contents.keys() | packages) & sys.modules.keys():
        is_outdated |= getattr(sys.modules[name], _LOADED_FROM, None) != contents.get(name)
    if is_outdated:
        for name in list(sys.modules):
            if name.partition(".")[0] in packages:
                del sys.modules[name]
