"""Recognises the code whose value only becomes the message of an error. Its wording cannot change a result."""

import ast
from collections.abc import Iterable, Iterator

from threatscope.pipeline.fingerprints.effects import Effects
from threatscope.pipeline.fingerprints.harmless import contains
from threatscope.pipeline.fingerprints.sources import Function, Module


def is_prose(argument: ast.expr) -> bool:
    """Say whether an exception's argument is a message for people. A single word may be a code that a caller reads."""
    match argument:
        case ast.Constant(value=str(text)):
            return " " in text
        case ast.JoinedStr(values=pieces):
            return any(is_prose(piece) for piece in pieces)
        case ast.BinOp(op=ast.Add()):
            return is_prose(argument.left) or is_prose(argument.right)
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(separator)), attr="join")):
            return any(character.isspace() for character in separator)
    return False


def message_code(function: Function, module: Module, effects: Effects) -> set[ast.AST]:
    """Return the statements and the arguments in a function that only make the message of an error that it raises.

    The statements are the assignments right before a `raise`. They have no effect, and their variables no other use.
    """
    code: set[ast.AST] = set()
    for block in _blocks(function):
        match block[-1]:
            case ast.Raise(exc=ast.Call(args=arguments)):
                assignments = _last_assignments(block[:-1], module, effects)
                messages = [argument for argument in arguments if _is_message(argument, assignments)]
                candidates = [*assignments.values(), *messages]
                if assignments and not _is_used_elsewhere(assignments, function, candidates):
                    code.update(candidates)
    return code


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """Yield every list of statements in a node that has more than one."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        children = getattr(node, field, [])
        if len(children) > 1 and isinstance(children[0], ast.stmt):
            yield children
        for child in children:
            yield from _blocks(child)


def _last_assignments(statements: list[ast.stmt], module: Module, effects: Effects) -> dict[str, ast.Assign]:
    """Return the assignments without an effect that the statements end in, by their variables."""
    assignments: dict[str, ast.Assign] = {}
    for statement in reversed(statements):
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) if name not in assignments:
                if effects.in_code([statement], module) or contains(statement, (ast.NamedExpr, ast.Yield, ast.Await)):
                    break
                assignments[name] = statement
            case _:
                break
    return assignments


def _is_message(argument: ast.expr, assignments: dict[str, ast.Assign]) -> bool:
    if isinstance(argument, ast.Name) and argument.id in assignments:
        return is_prose(assignments[argument.id].value)
    return is_prose(argument)


def _is_used_elsewhere(variables: Iterable[str], function: Function, places: Iterable[ast.AST]) -> bool:
    names = set(variables)
    inside = {node for place in places for node in ast.walk(place)}
    for node in ast.walk(function):
        if isinstance(node, ast.Global | ast.Nonlocal):
            return True
        if isinstance(node, ast.Name) and node.id in names and node not in inside:
            return True
    return False
