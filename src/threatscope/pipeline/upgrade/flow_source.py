"""Reads and rewrites the imports in a flow's source. Unless it says otherwise, a function needs valid Python."""

import ast
import copy
import io
import tokenize

from threatscope.pipeline.upgrade.moved_names import MOVED_NAMES, REMOVED_PACKAGE


def is_from_old_release(source: str) -> bool:
    """Return whether a flow imports from the package that every flow of version 0.1.0 used."""
    names = [name for node in ast.walk(ast.parse(source)) for name in imported_names(node)]
    return any(name.startswith(f"{REMOVED_PACKAGE}.") for name in names)


def imported_names(node: ast.AST) -> list[str]:
    """Return the dotted names that a node imports, if it is an import."""
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return []


def rewrite_imports(source: str) -> str:
    """Point each import of one of our names that has moved at its public replacement, under its old name."""
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    lines = source.split("\n")
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if not MOVED_NAMES.keys() & imported_names(node):
            continue
        last_line = node.end_lineno or node.lineno
        # Python counts columns in bytes.
        before = lines[node.lineno - 1].encode()[: node.col_offset].decode()
        after = lines[last_line - 1].encode()[node.end_col_offset :].decode()
        separator = "; " if before.strip() else f"\n{before}"
        statements = [_moved_import(str(node.module), alias) for alias in node.names]
        lines[node.lineno - 1 : last_line] = [before + separator.join(statements) + after]
    return "\n".join(lines)


def top_level_imports(source: str) -> dict[str, str]:
    """Return a statement for each name that the module imports at its top level, by that name."""
    statements = {}
    for node in _top_level_import_nodes(source):
        for alias in node.names:
            single = copy.copy(node)
            single.names = [alias]
            statements[alias.asname or alias.name] = ast.unparse(single)
    return statements


def import_lines(source: str) -> set[int]:
    """Return the indices of the lines that are blank, or part of an import at the top level."""
    indices = {index for index, line in enumerate(source.split("\n")) if not line.strip()}
    for node in _top_level_import_nodes(source):
        indices.update(range(node.lineno - 1, node.end_lineno or node.lineno))
    return indices


def add_imports(source: str, statements: list[str]) -> str:
    """Put import statements after the last of the imports with which the module begins."""
    end_of_imports = 0
    for node in ast.parse(source).body:
        if not isinstance(node, ast.Import | ast.ImportFrom | ast.Expr):  # The expression is the docstring.
            break
        end_of_imports = node.end_lineno or node.lineno
    lines = source.split("\n")
    return "\n".join([*lines[:end_of_imports], *statements, *lines[end_of_imports:]])


def differs_only_in_format(first: str, second: str) -> bool:
    """Return whether two sources have the same code and the same comments. Invalid Python differs from anything."""
    try:
        return ast.dump(ast.parse(first)) == ast.dump(ast.parse(second)) and _comments(first) == _comments(second)
    except SyntaxError:
        return False


def _comments(source: str) -> list[str]:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return [token.string for token in tokens if token.type == tokenize.COMMENT]


def _top_level_import_nodes(source: str) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]


def _moved_import(module: str, alias: ast.alias) -> str:
    path = f"{module}.{alias.name}"
    new_module, _, new_name = MOVED_NAMES.get(path, path).rpartition(".")
    local_name = alias.asname or alias.name
    statement = f"from {new_module} import {new_name}"
    return statement if local_name == new_name else f"{statement} as {local_name}"
