"""Finds the files behind a user's part and hashes them, without running any. Comments and layout do not count."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from threatscope.config.parts import Part
from threatscope.core.errors import format_list
from threatscope.user_code.installed import INSTALL_FOLDERS

# Booleans to the YAML 1.1 reader of Ultralytics, but text to ours, and so `no` would count as true.
_OLD_YAML_BOOLEANS = ("yes", "no", "on", "off")
_NEVER_ON_IMPORT = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")


@dataclass(frozen=True)
class PartSources:
    """What a part is made of. An installed library counts by its name here, and all other code by its text."""

    files: dict[str, Path]  # By module name, or by its own path for a model YAML.
    libraries: list[str]  # The top-level import names of everything else that those files import.
    sha256: str
    sibling_folders: tuple[Path, ...] = ()  # Where modules lie that a file beside them imports by their bare names.


def read_sources(part: Part) -> PartSources:
    """Return the part's module with all of the user's modules that it imports. A wrong path raises an error."""
    if part.is_layout:
        digest = hashlib.sha256(ascii(read_layout(part)).encode()).hexdigest()
        return PartSources({part.path: part.folder / part.path}, [], digest)

    module, _ = part.module_and_name
    own_package = module.partition(".")[0]
    _check_name_is_defined(part)
    files: dict[str, Path] = {}
    meanings = {}
    libraries = set()
    sibling_folders: dict[str, Path] = {}  # By the sibling's top-level name.
    waiting = [(name, part.folder) for name in _with_parents(module)]  # Each with the folder of its importer.
    seen = set()
    while waiting:
        name, importers_folder = waiting.pop()
        if (name, importers_folder) in seen:
            continue
        seen.add((name, importers_folder))
        package = name.partition(".")[0]
        if _is_sibling(package, importers_folder, part.folder):
            first_folder = sibling_folders.setdefault(package, importers_folder)
            if first_folder != importers_folder:
                raise part.error(
                    f"`import {package}` may mean the module in {first_folder} or the one in {importers_folder}. "
                    "Import each by its path from the project's folder."
                )
        folder = sibling_folders.get(package, part.folder)
        if not _counts_by_text(package, folder, is_named=package == own_package):
            libraries.add(package)
        elif name not in files and (file := _source_file(find_module(name, folder))):
            tree = _parse(part, file)
            files[name] = file
            meanings[name] = _meaning(tree)
            waiting += [(imported, file.parent) for imported in _imported_names(tree, name, file)]
    digest = hashlib.sha256(ascii([part.module_and_name, sorted(meanings.items())]).encode()).hexdigest()
    libraries -= {"threatscope", *sibling_folders}
    folders = tuple(sorted(set(sibling_folders.values())))
    return PartSources(dict(sorted(files.items())), sorted(libraries), digest, folders)


def read_layout(part: Part) -> dict[str, Any]:
    """Return the values of a part that is an Ultralytics model YAML."""
    file = part.folder / part.path
    if not file.is_file():
        raise part.error(f"There is no such file in {part.folder}.")
    try:
        layout = YAML(typ="safe").load(file.read_bytes())
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise part.error(f"this is not valid YAML: {problem}.", file, mark.line + 1 if mark else None) from None
    for section in ("backbone", "head"):
        layers = layout.get(section) if isinstance(layout, dict) else None
        if not isinstance(layers, list) or not layers:
            raise part.error(f"it has no list of layers under `{section}`, as an Ultralytics model YAML does.", file)
        for number, layer in enumerate(layers, 1):
            if problem := _layer_problem(layer):
                raise part.error(f"entry {number} of `{section}` is {layer}. {problem}", file)
    return layout


def place_of_definition(part: Part) -> tuple[Path | None, int | None]:
    """Return the file of a part and the line that binds its name, as far as they are known."""
    if part.is_layout:
        return part.folder / part.path, None
    module, name = part.module_and_name
    file = _source_file(find_module(module, part.folder))
    return file, _bound_names(_parse(part, file)).get(name) if file else None


def _layer_problem(layer: Any) -> str | None:
    """Return what is wrong with one layer of a model YAML, if anything is."""
    if not isinstance(layer, list) or [type(value) for value in layer[2:]] != [str, list]:
        return "Write it as [from, repeats, module, [arguments]]."
    for argument in layer[3]:
        if str(argument).lower() in _OLD_YAML_BOOLEANS:
            return f"Write True or False in place of {argument}."
    return None


def _check_name_is_defined(part: Part) -> None:
    module, name = part.module_and_name
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names and (part.folder / f"{package}.py").is_file():
        raise part.error(f"Python has a module of its own that is called {package}. Rename {package}.py.")
    spec = find_module(module, part.folder)
    if spec is None:
        expected = f"{module.replace('.', '/')}.py"
        raise part.error(f"There is no {expected} in {part.folder}, and no installed module {module}.")
    if file := _source_file(spec):
        names = _bound_names(_parse(part, file))
        if not {name, "*", "__getattr__"} & names.keys():
            raise part.error(f"it defines no {name}. It has {format_list(names)}.", file)


def find_module(name: str, folder: Path) -> ModuleSpec | None:
    """Find a module in `folder`, or else among the installed ones, without importing the packages that hold it."""
    package, *inner_names = name.split(".")
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(package, [str(folder)])
    if spec is None or not spec.has_location:  # As in Python, a bare folder gives way to an installed package.
        installed = _find_installed(package)
        if installed and (spec is None or installed.has_location):
            spec = installed
    if spec is None:
        return None
    # The finder recomputes a bare folder's path from sys.path, so the folder is named here.
    is_bare_folder = not spec.has_location and (folder / package).is_dir()
    locations = [str(folder / package)] if is_bare_folder else list(spec.submodule_search_locations or [])
    for inner_name in inner_names:
        spec = PathFinder.find_spec(inner_name, locations)
        locations = [str(Path(location, inner_name)) for location in locations]
    return spec


def _find_installed(package: str) -> ModuleSpec | None:
    """Find a top-level module as a fresh import would, whatever has been loaded under its name before."""
    specs = (finder.find_spec(package, None) for finder in sys.meta_path)
    return next(filter(None, specs), None)


def _is_sibling(package: str, importers_folder: Path, project_folder: Path) -> bool:
    """Tell whether a top-level name can only mean a module beside the importing file, as it would in a script."""
    if importers_folder == project_folder or package in sys.stdlib_module_names:
        return False
    sibling = PathFinder.find_spec(package, [str(importers_folder)])
    if sibling is None:
        return False
    rival = find_module(package, project_folder)
    if rival is None or (rival.has_location and rival.origin == sibling.origin):
        return True
    # A bare folder of the project, such as models/, gives way to a file of that name.
    return sibling.has_location and not rival.has_location and (project_folder / package).is_dir()


def _counts_by_text(package: str, folder: Path, is_named: bool) -> bool:
    """Tell whether a package is the user's own: in the project, or named by the part and installed as editable."""
    if package in sys.stdlib_module_names or package == "threatscope":
        return False
    spec = find_module(package, folder)
    if spec is None:
        return False
    place = Path(spec.origin) if spec.origin else folder / package
    if not place.exists():
        place = Path(next(iter(spec.submodule_search_locations or []), ""))
    if INSTALL_FOLDERS.intersection(place.parts):
        return False
    return is_named or place.is_relative_to(folder)


def _source_file(spec: ModuleSpec | None) -> Path | None:
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _parse(part: Part, file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), str(file))
    except (SyntaxError, ValueError) as error:
        problem = getattr(error, "msg", error)
        raise part.error(f"this is not valid Python: {problem}.", file, getattr(error, "lineno", None)) from None


def _bound_names(node: ast.AST) -> dict[str, int]:
    """Return the line on which each name is last bound, outside of functions and classes."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {node.name: node.lineno}
        case ast.Name(ctx=ast.Store()):
            return {node.id: node.lineno}
        case ast.alias():
            return {node.asname or node.name.partition(".")[0]: node.lineno}
    return {name: line for child in ast.iter_child_nodes(node) for name, line in _bound_names(child).items()}


def _imported_names(tree: ast.Module, module: str, file: Path) -> Iterator[str]:
    """Yield every dotted name that the module may import, also inside its functions. Some are no modules."""
    package_parts = module.split(".") if file.name == "__init__.py" else module.split(".")[:-1]
    for node in _nodes_that_can_run(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _with_parents(alias.name)
        elif isinstance(node, ast.ImportFrom):
            start = package_parts[: len(package_parts) - node.level + 1] if node.level else []
            for alias in node.names:
                yield from _with_parents(".".join(filter(None, [*start, node.module, alias.name])))


def _nodes_that_can_run(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a syntax tree, without the blocks that are only for a type checker or for running the file as a script."""
    yield node
    is_skipped = isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_ON_IMPORT
    for child in node.orelse if isinstance(node, ast.If) and is_skipped else ast.iter_child_nodes(node):
        yield from _nodes_that_can_run(child)


def _with_parents(name: str) -> Iterator[str]:
    words = name.split(".")
    return (".".join(words[:length]) for length in range(1, len(words) + 1))


def _meaning(node: Any) -> Any:
    """Return a syntax tree as nested lists, without docstrings, and without the empty fields that Pythons differ in."""
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _meaning(value)) for name, value in ast.iter_fields(node)]
    return [type(node).__name__, *(field for field in fields if field[1] not in (None, []))]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
