"""Reads a flow's source, to point its imports at the public API and to find what would keep it from running."""

import ast
import builtins
import pkgutil
import symtable
from collections.abc import Iterator

from threatscope.pipeline.upgrade.moved_names import MOVED_NAMES, REMOVED_METHODS

_MODULE_GLOBALS = {"__file__", *dir(builtins)}


def rewrite_imports(source: str) -> str:
    """Point each import of one of our names that has moved at its public replacement, under its old name."""
    try:
        imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    except SyntaxError:
        return source
    lines = source.split("\n")
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if any(f"{node.module}.{alias.name}" in MOVED_NAMES for alias in node.names):
            last_line = node.end_lineno or node.lineno
            # Python counts columns in bytes.
            before = lines[node.lineno - 1].encode()[: node.col_offset].decode()
            after = lines[last_line - 1].encode()[node.end_col_offset :].decode()
            separator = f"\n{before}" if not before.strip() else "; "
            statements = [_import_statement(str(node.module), alias) for alias in node.names]
            lines[node.lineno - 1 : last_line] = [before + separator.join(statements) + after]
    return "\n".join(lines)


def find_faults(source: str) -> list[str]:
    """Return what would keep a flow from running with this version, as sentences. The flow's code is not run."""
    try:
        tree = ast.parse(source)
        scopes = symtable.symtable(source, "flow", "exec")
    except SyntaxError as error:
        return [f"line {error.lineno} is not valid Python."]
    faults = []
    for node in ast.walk(tree):
        for name in _imported_names(node):
            if name.split(".")[0] == "threatscope" and not _exists(name):
                faults.append(f"it imports {name}, which this version does not have.")
        if isinstance(node, ast.Attribute) and node.attr in REMOVED_METHODS:
            faults.append(f"it uses .{node.attr}, which this version does not have. {REMOVED_METHODS[node.attr]}")
    has_star_import = any(name.endswith(".*") for node in ast.walk(tree) for name in _imported_names(node))
    if not has_star_import:
        faults += [f"it uses {name}, which it does not define." for name in sorted(_undefined_names(scopes))]
    return faults


def _import_statement(module: str, alias: ast.alias) -> str:
    path = f"{module}.{alias.name}"
    new_module, _, new_name = MOVED_NAMES.get(path, path).rpartition(".")
    local_name = alias.asname or alias.name
    statement = f"from {new_module} import {new_name}"
    return statement if local_name == new_name else f"{statement} as {local_name}"


def _imported_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return []


def _exists(dotted_name: str) -> bool:
    try:
        pkgutil.resolve_name(dotted_name.removesuffix(".*"))
    except (ImportError, AttributeError):
        return False
    return True


def _undefined_names(module: symtable.SymbolTable) -> set[str]:
    """Return the global names that the module reads somewhere and binds nowhere."""
    used = set()
    bound = set(_MODULE_GLOBALS)
    for scope in _all_scopes(module):
        for symbol in scope.get_symbols():
            if symbol.is_global() and symbol.is_referenced():
                used.add(symbol.get_name())
            if symbol.is_global() and (symbol.is_assigned() or symbol.is_imported()):
                bound.add(symbol.get_name())
    return used - bound


def _all_scopes(scope: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield scope
    for child in scope.get_children():
        yield from _all_scopes(child)
