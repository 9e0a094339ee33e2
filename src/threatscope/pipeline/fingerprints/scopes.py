"""Python's rules of scope: which names in a function, a class body or a comprehension are its own variables."""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from threatscope.pipeline.fingerprints.sources import Function, Import, Module, bound_names


@dataclass(eq=False)
class Scope:
    """The names that one scope binds. `imports` has those that only ever stand for one imported dotted name."""

    variables: set[str]
    imports: dict[str, str] = field(default_factory=dict)
    global_names: set[str] = field(default_factory=set)
    is_class: bool = False


def function_scope(function: Function | ast.Lambda, module: Module) -> Scope:
    """Return the scope of a function's body."""
    body: Sequence[ast.AST] = [function.body] if isinstance(function, ast.Lambda) else function.body
    bindings = Counter(bound_names(body))
    bindings.update(node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg))
    scope = Scope(set(bindings))
    for statement in _statements_in_scope(body):
        if isinstance(statement, ast.Global | ast.Nonlocal):
            scope.variables -= set(statement.names)
        if isinstance(statement, ast.Global):
            scope.global_names |= set(statement.names)
        if isinstance(statement, Import):
            for name, target, _ in module.import_bindings(statement):
                if bindings[name] == 1 and name in scope.variables:
                    scope.imports[name] = target
    return scope


def scope_of(name: str, scopes: Sequence[Scope]) -> Scope | None:
    """Return the scope that `name` belongs to, or None if it is global. `scopes` are ordered from the outermost."""
    for scope in reversed(scopes):
        if scope.is_class and scope is not scopes[-1]:  # A method cannot see the names of its class's body.
            continue
        if name in scope.global_names:
            return None
        if name in scope.variables:
            return scope
    return None


def _statements_in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, ast.expr | Function | ast.ClassDef):
            yield node
            yield from _statements_in_scope(ast.iter_child_nodes(node))
