"""Finds what would keep a flow from running with this version, without running the flow's code."""

import ast
import builtins
import pkgutil
import symtable
from collections.abc import Iterator

from threatscope.pipeline.upgrade.flow_source import imported_names
from threatscope.pipeline.upgrade.moved_names import REMOVED_FROM_PIPELINE, REMOVED_FROM_PROJECT

_MODULE_GLOBALS = {"__file__", *dir(builtins)}


def find_faults(source: str) -> list[str]:
    """Return a sentence for each fault in a flow's source, which must be valid Python."""
    tree = ast.parse(source)
    imports = [name for node in ast.walk(tree) for name in imported_names(node)]
    faults = [
        f"it imports {name}, which this version does not have."
        for name in imports
        if name.split(".")[0] == "threatscope" and not _exists(name)
    ]
    faults += _removed_attributes(tree)
    faults += _calls_with_too_many_arguments(tree)
    if not any(name.endswith(".*") for name in imports):
        faults += [f"it uses {name}, which it does not define." for name in sorted(undefined_names(source))]
    return faults


def undefined_names(source: str) -> set[str]:
    """Return the global names that a module reads somewhere and binds nowhere."""
    used = set()
    bound = set(_MODULE_GLOBALS)
    for scope in _all_scopes(symtable.symtable(source, "flow", "exec")):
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


def _exists(dotted_name: str) -> bool:
    try:
        pkgutil.resolve_name(dotted_name.removesuffix(".*"))
    except (ImportError, AttributeError):
        return False
    return True


def _removed_attributes(tree: ast.Module) -> Iterator[str]:
    """Go by the names that the flows give these objects: `pipeline` and `pipeline.project`."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute):
            continue
        owner = ast.unparse(node.value)
        if owner == "pipeline" and node.attr in REMOVED_FROM_PIPELINE:
            yield f"it uses {owner}.{node.attr}, which is gone. {REMOVED_FROM_PIPELINE[node.attr]}"
        if owner == "pipeline.project" and node.attr in REMOVED_FROM_PROJECT:
            yield f"it uses {owner}.{node.attr}, which is gone. Use a path under `pipeline.project.root`."


def _calls_with_too_many_arguments(tree: ast.Module) -> Iterator[str]:
    """A function of the template whose arguments change their meaning takes them by keyword, so old calls show here."""
    most_arguments = {
        node.name: len(node.args.posonlyargs + node.args.args)
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and not node.args.vararg and not node.decorator_list
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and len(node.args) > most_arguments.get(ast.unparse(node.func), len(node.args)):
            yield f"line {node.lineno} gives {ast.unparse(node.func)} more arguments than it takes."
