"""Parses Python modules without importing them, and finds the definition that a dotted name refers to."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from threatscope.core.errors import ThreatscopeError

Function = ast.FunctionDef | ast.AsyncFunctionDef
Import = ast.Import | ast.ImportFrom
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

_DOTTED_NAME = re.compile(r"\w+(\.\w+)*(\.\w+|:\w+|\.)", re.ASCII)


class Symbol(NamedTuple):
    """A top-level name of a module. An empty `name` stands for the module itself."""

    module: str
    name: str = ""


class Module:
    """One module's top-level statements, and the names that they bind."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.text = path.read_text(encoding="utf-8")
        self.imports: dict[str, str] = {}  # The dotted name that each imported name stands for.
        self.imported: list[str] = []  # The dotted names that are imported whenever this module is.
        self.definitions: dict[str, list[ast.stmt]] = defaultdict(list)  # The statements that bind each name.
        self.statements: list[ast.stmt] = []  # All that run on import, in order.
        self._syntax = ast.parse(self.text, str(path))
        for statement in self._syntax.body:
            self._add(statement)

    @cached_property
    def used_names(self) -> set[str]:
        """Every name and dotted name in the module's code, such as `np`, `np.linalg` and `np.linalg.norm`."""
        nodes = [node for node in ast.walk(self._syntax) if isinstance(node, ast.Name | ast.Attribute)]
        return {".".join(dotted_parts(node)) for node in nodes}

    def import_bindings(self, statement: Import) -> Iterator[tuple[str, str, str]]:
        """Yield (bound name, the dotted name that it stands for, the dotted name that is imported) for each name."""
        for alias in statement.names:
            if alias.name == "*":
                raise ThreatscopeError(
                    f"{self.path}, line {statement.lineno}: `import *` hides which code a stage runs. Name each import."
                )
            if isinstance(statement, ast.ImportFrom):
                dotted = f"{self._source_of(statement)}.{alias.name}"
                yield alias.asname or alias.name, dotted, dotted
            elif alias.asname:
                yield alias.asname, alias.name, alias.name
            else:
                package = alias.name.partition(".")[0]
                yield package, package, alias.name

    def _source_of(self, statement: ast.ImportFrom) -> str:
        if not statement.level:
            return statement.module or ""
        parts = self.name.split(".")
        if self.path.name == "__init__.py":
            parts.append("__init__")
        return ".".join(filter(None, [*parts[: -statement.level], statement.module]))

    def _add(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Import() | ast.ImportFrom():
                self._add_import(statement)
            case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=[]):
                pass
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)) if _are_independent(
                targets, values
            ):
                for target, value in zip(targets, values, strict=True):
                    self._add(ast.Assign([target], value))
            case _:
                for name in dict.fromkeys(bound_names([statement])):
                    self.definitions[name].append(statement)
                self.statements.append(statement)

    def _add_import(self, statement: Import) -> None:
        self.statements.append(statement)
        for name, target, imported in self.import_bindings(statement):
            self.imports[name] = target
            self.imported.append(imported)


class SourceTree:
    """The code that is fingerprinted by its text. Anything else that it imports is a library.

    `roots` maps a top-level import name to a package's folder, or to a single file.
    """

    def __init__(self, roots: Mapping[str, Path]) -> None:
        self.roots = roots
        self._modules: dict[str, Module] = {}
        self._paths: dict[str, Path | None] = {}

    def path_of(self, name: str) -> Path | None:
        """Return the file of the module `name`, or None if the tree has no such module."""
        if name not in self._paths:
            self._paths[name] = self._find(name)
        return self._paths[name]

    def module(self, name: str) -> Module:
        """Return a module of the tree, which is parsed once."""
        if name not in self._modules:
            path = self.path_of(name)
            if path is None:
                raise ModuleNotFoundError(name)
            self._modules[name] = Module(name, path)
        return self._modules[name]

    def named_by(self, text: str) -> list[str]:
        """Return the dotted names of the tree that a string may stand for, which are usually none.

        A string may be `package.module`, `package.module:name`, or the start `package.` of a name that is computed.
        """
        if not _DOTTED_NAME.fullmatch(text):
            return []
        if text.endswith("."):
            package = self.path_of(text[:-1])
            if package is None or package.name != "__init__.py":
                return [text[:-1]] if package else []
            files = sorted(path.relative_to(package.parent) for path in package.parent.rglob("*.py"))
            return [(text + ".".join(file.with_suffix("").parts)).removesuffix(".__init__") for file in files]
        module = text.partition(":")[0]
        return [text.replace(":", ".")] if self.path_of(".".join(module.split(".")[:2])) else []

    def resolve(self, parts: Sequence[str]) -> tuple[Symbol | None, Sequence[str]]:
        """Return the symbol that a dotted name starts with, and the attributes that follow it.

        Imports are followed to the definition. For a library's name, return None and its whole dotted name.
        """
        if parts[0] not in self.roots:
            return None, parts
        module = self.module(parts[0])
        for position, part in enumerate(parts[1:], start=1):
            rest = parts[position + 1 :]
            submodule = f"{module.name}.{part}"
            if part in module.definitions:
                return Symbol(module.name, part), rest
            if module.imports.get(part, submodule) != submodule:
                return self.resolve([*module.imports[part].split("."), *rest])
            if not self.path_of(submodule):
                return Symbol(module.name), parts[position:]
            module = self.module(submodule)
        return Symbol(module.name), []

    def _find(self, name: str) -> Path | None:
        root, *parts = name.split(".")
        if root not in self.roots:
            return None
        base = self.roots[root].joinpath(*parts)
        # Names are compared as text, because some file systems take `Dataset.py` for `dataset.py`.
        for candidate in (base / "__init__.py", base.with_suffix(".py")):
            if candidate.is_file() and any(path.name == candidate.name for path in candidate.parent.iterdir()):
                return candidate
        return None


def dotted_parts(node: ast.AST) -> list[str]:
    """Return the parts of an expression such as `np.linalg.norm`, or an empty list for any other expression."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute):
        owner = dotted_parts(node.value)
        return [*owner, node.attr] if owner else []
    return []


def bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield a name each time that `nodes` bind it in their own scope."""
    for node in nodes:
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                yield node.id
        elif isinstance(node, Function | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.comprehension):  # Its target has its own scope, but a `:=` in it does not.
            yield from bound_names([node.iter, *node.ifs])
        elif not isinstance(node, ast.Lambda):
            if isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
                yield node.name
            if isinstance(node, ast.MatchMapping) and node.rest:
                yield node.rest
            yield from bound_names(ast.iter_child_nodes(node))


def parameters_of(function: Function | ast.Lambda) -> list[str]:
    """Return the names of the parameters that can be passed by keyword, in order."""
    return [parameter.arg for parameter in (*function.args.args, *function.args.kwonlyargs)]


def _are_independent(targets: list[ast.expr], values: list[ast.expr]) -> bool:
    """Say whether `A, B = 1, 2` means the same as two assignments."""
    if len(targets) != len(values) or not all(isinstance(target, ast.Name) for target in targets):
        return False
    names = set(bound_names(targets))
    inner_nodes = [node for value in values for node in ast.walk(value)]
    return not any(isinstance(node, ast.Starred) or getattr(node, "id", None) in names for node in inner_nodes)
