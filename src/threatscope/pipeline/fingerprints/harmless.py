"""Recognises the code that cannot change a result: docstrings and logging."""

import ast

from threatscope.pipeline.fingerprints.sources import Function, Module, dotted_parts

_LOG_METHODS = {"debug", "info", "warning", "error", "exception", "critical", "log", "setLevel", "addHandler"}
# Decorators that read neither a function's annotations nor its name, and that pass its arguments on as they are.
_PLAIN_DECORATORS = {
    *("property", "cached_property", "setter", "classmethod", "staticmethod", "abstractmethod", "override"),
    *("cache", "lru_cache", "contextmanager", "asynccontextmanager", "no_grad", "inference_mode", "dataclass"),
}


def is_harmless(statement: ast.stmt, module: Module) -> bool:
    """Say whether a statement can be left out of a fingerprint. A log call's arguments are taken to have no effects."""
    match statement:
        case ast.Pass() | ast.Expr(value=ast.Constant()):
            return True
        case ast.Expr(value=ast.Call() as call):
            return _is_log_call(call, module) and not contains(call, (ast.NamedExpr, ast.Yield, ast.Await))
        case ast.If(test=header) | ast.For(iter=ast.Tuple() | ast.List() as header):
            is_inert = not contains(header, (ast.Call, ast.NamedExpr, ast.Yield, ast.Await))
            return is_inert and all(is_harmless(inner, module) for inner in (*statement.body, *statement.orelse))
    return False


def has_plain_decorators(definition: Function | ast.ClassDef) -> bool:
    """Say whether all of a definition's decorators are known to leave its names and its annotations unused."""
    for decorator in definition.decorator_list:
        parts = dotted_parts(decorator.func if isinstance(decorator, ast.Call) else decorator)
        if not parts or parts[-1] not in _PLAIN_DECORATORS:
            return False
    return True


def _is_log_call(call: ast.Call, module: Module) -> bool:
    match call:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="warnings"), attr="filterwarnings"), args=[action, *_]):
            return isinstance(action, ast.Constant) and action.value == "ignore"
        case ast.Call(func=ast.Attribute(value=logger, attr=method)) if method in _LOG_METHODS:
            return _is_logger(logger, module)
    return False


def _is_logger(node: ast.expr, module: Module) -> bool:
    if isinstance(node, ast.Name):
        match module.definitions.get(node.id):
            case [ast.Assign(value=value) | ast.AnnAssign(value=ast.Call() as value)]:
                node = value
    return isinstance(node, ast.Call) and dotted_parts(node.func) == ["logging", "getLogger"]


def contains(node: ast.AST, kinds: tuple[type[ast.AST], ...]) -> bool:
    """Say whether `node`, or any node inside it, is of one of these kinds."""
    return any(isinstance(inner, kinds) for inner in ast.walk(node))
