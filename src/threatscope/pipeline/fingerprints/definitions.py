"""The normalised definitions of a source tree, each worked out once for all stages."""

import ast
from collections import defaultdict
from dataclasses import dataclass, field

from threatscope.pipeline.fingerprints.effects import Effects, imports_for_effect
from threatscope.pipeline.fingerprints.harmless import has_plain_decorators
from threatscope.pipeline.fingerprints.normalisation import Normaliser
from threatscope.pipeline.fingerprints.sources import Function, Import, SourceTree, Symbol, dotted_parts
from threatscope.pipeline.fingerprints.tokens import Library, Token

# Base classes that call no method of their subclasses.
_PLAIN_BASES = {"typing.NamedTuple", "typing.Generic", "typing.Protocol", "abc.ABC"}


@dataclass
class ClassParts:
    """A top-level class, taken apart so that a stage can reach each method by itself."""

    node: ast.ClassDef
    methods: dict[str, list[Function]] = field(default_factory=lambda: defaultdict(list))
    rest: list[ast.stmt] = field(default_factory=list)  # Fields, and methods that a decorator may call.
    bases: list[Symbol] = field(default_factory=list)  # Those that are classes of the source tree.
    extends_library: bool = False  # Then the library may call any method, and store any attribute under its name.


class Definitions:
    """Gives the tokens of top-level definitions, of methods, and of what a module does on import."""

    def __init__(self, tree: SourceTree) -> None:
        self.tree = tree
        self._effects = Effects(tree)
        self._classes: dict[Symbol, ClassParts | None] = {}
        self._tokens: dict[tuple[object, ...], list[Token]] = {}

    def function(self, symbol: Symbol) -> Function | None:
        """Return the function that `symbol` is, or None if it is anything else or a decorator may have replaced it."""
        match self._statements(symbol):
            case [ast.FunctionDef() | ast.AsyncFunctionDef() as function] if has_plain_decorators(function):
                return function
        return None

    def class_parts(self, symbol: Symbol) -> ClassParts | None:
        """Return the parts of the class that `symbol` is, or None if it is anything else."""
        if symbol not in self._classes:
            self._classes[symbol] = None
            match self._statements(symbol):
                case [ast.ClassDef() as node]:
                    self._classes[symbol] = self._take_apart(symbol, node)
        return self._classes[symbol]

    def tokens(self, symbol: Symbol, with_types: bool = False) -> list[Token]:
        """Return a definition's tokens. A class comes without its methods, and with its fields' types on request."""
        key = ("definition", symbol, with_types)
        if key not in self._tokens:
            normaliser = self._normaliser(symbol.module)
            if parts := self.class_parts(symbol):
                normaliser.add_class(parts.node, parts.rest, with_types)
            else:
                normaliser.add_statements(self._statements(symbol))
            self._tokens[key] = normaliser.tokens
        return self._tokens[key]

    def method_tokens(self, symbol: Symbol, parts: ClassParts, name: str) -> list[Token]:
        """Return the tokens of one method of the class `symbol`. A property's setter comes with it."""
        key = ("method", symbol, name)
        if key not in self._tokens:
            normaliser = self._normaliser(symbol.module)
            for method in parts.methods[name]:
                normaliser.add_method(method, parts.node.body)
            self._tokens[key] = normaliser.tokens
        return self._tokens[key]

    def effect_tokens(self, name: str) -> list[Token]:
        """Return the tokens of what a module does on import, besides binding names. Most modules have none."""
        key = ("effects", name)
        if key not in self._tokens:
            module = self.tree.module(name)
            normaliser = self._normaliser(name)
            for statement in module.statements:
                if isinstance(statement, Import):
                    normaliser.tokens += map(Library, imports_for_effect(statement, module, self.tree))
                elif self._effects.on_import(statement, module):
                    normaliser.add_statements([statement])
            self._tokens[key] = normaliser.tokens
        return self._tokens[key]

    def _normaliser(self, module: str) -> Normaliser:
        return Normaliser(self.tree, self.tree.module(module), self._effects)

    def _statements(self, symbol: Symbol) -> list[ast.stmt]:
        return self.tree.module(symbol.module).definitions.get(symbol.name, [])

    def _take_apart(self, symbol: Symbol, node: ast.ClassDef) -> ClassParts:
        parts = ClassParts(node, extends_library=bool(node.keywords) or not has_plain_decorators(node))
        if "self.__dict__" in self.tree.module(symbol.module).text:  # Then the names of attributes are data too.
            parts.extends_library |= any(getattr(inner, "attr", "") == "__dict__" for inner in ast.walk(node))
        for statement in node.body:
            if isinstance(statement, Function) and has_plain_decorators(statement):
                parts.methods[statement.name].append(statement)
            else:
                parts.rest.append(statement)
        for base in node.bases:
            names = dotted_parts(base.value if isinstance(base, ast.Subscript) else base)
            base_symbol, rest = self.tree.resolve([*symbol.module.split("."), *names])
            base_parts = self.class_parts(base_symbol) if base_symbol and not rest else None
            if base_symbol and base_parts:
                parts.bases.append(base_symbol)
                parts.extends_library |= base_parts.extends_library
            elif ".".join(rest) not in _PLAIN_BASES:
                parts.extends_library = True
        return parts
