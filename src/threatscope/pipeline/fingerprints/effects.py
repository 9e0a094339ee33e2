"""Tells code that only makes a value from code that may also change something else, such as a library's settings.

Code is taken to have an effect unless it is known to have none. Reading an attribute and applying an operator are
taken to have none.
"""

import ast
import builtins
import sys
from collections.abc import Iterable, Sequence

from threatscope.pipeline.fingerprints.harmless import is_harmless
from threatscope.pipeline.fingerprints.libraries import DISTRIBUTIONS, NOT_COMPUTING
from threatscope.pipeline.fingerprints.sources import Function, Import, Module, SourceTree, Symbol, dotted_parts

# For each library, the functions, classes and decorators that only make a value.
_PURE_NAMES = {
    "builtins": "abs all any bool bytes bytes.fromhex classmethod dict dict.fromkeys dir enumerate float frozenset int "
    "isinstance len list max min property range repr round set sorted staticmethod str sum tuple type zip",
    "abc": "abstractmethod",
    "collections": "Counter defaultdict",
    "contextlib": "asynccontextmanager contextmanager",
    "dataclasses": "dataclass field",
    "datetime": "timedelta",
    "fractions": "Fraction",
    "functools": "cache cached_property lru_cache partial",
    "json": "dumps",
    "logging": "getLogger",
    "numpy": "arange array empty exp linspace ones zeros",
    "os": "sysconf",
    "pathlib": "Path",
    "polars": "Schema col",
    "pydantic": "AfterValidator BeforeValidator ConfigDict Field PrivateAttr StringConstraints field_validator "
    "model_validator",
    "re": "compile escape",
    "socket": "gethostname",
    "torch": "inference_mode nn.LeakyReLU no_grad",
    "typing": "TypeVar overload override",
}
_PURE_CALLABLES = {f"{library}.{name}" for library, names in _PURE_NAMES.items() for name in names.split()}
# Methods of texts, mappings, tuples, paths, polars' expressions and pydantic's errors that change nothing.
_PURE_METHODS = {
    *("join", "split", "strip", "lower", "upper", "encode", "removeprefix", "removesuffix", "startswith", "endswith"),
    *("get", "keys", "values", "items", "resolve", "abs", "is_null", "fill_null", "fill_nan", "errors", "_asdict"),
}
# These libraries keep no table of the classes that extend theirs.
_LIBRARIES_WITH_PLAIN_BASES = {*sys.stdlib_module_names, "pydantic", "ruamel", "torch", "torchvision", "ultralytics"}
# An instance of one of these runs no code but our own when it is made.
_PURE_BASES = {"abc.ABC", "pydantic.BaseModel", "typing.Generic", "typing.NamedTuple", "typing.Protocol"}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__", "model_post_init"}
_SUBCLASS_HOOKS = {"__init_subclass__", "__pydantic_init_subclass__"}


def imports_for_effect(statement: Import, module: Module, tree: SourceTree) -> list[str]:
    """Return the dotted names in an import that count even if no stage uses them, as a codec's plug-in does.

    They are those of a library that `libraries.py` does not list, and those that the module never uses.
    """
    names = []
    for alias, (_, _, imported) in zip(statement.names, module.import_bindings(statement), strict=True):
        library = imported.partition(".")[0]
        if library in tree.roots or library in sys.stdlib_module_names:
            continue
        is_listed = library in DISTRIBUTIONS or library in NOT_COMPUTING
        if not is_listed or (alias.asname or alias.name) not in module.used_names:
            names.append(imported)
    return names


class Effects:
    """Says which statements and expressions of a source tree may have an effect. It follows calls of our own code."""

    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree
        self._is_pure: dict[Symbol, bool] = {}

    def on_import(self, statement: ast.stmt, module: Module) -> bool:
        """Say whether a statement of a module or of a class's body may do more than bind names."""
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                return self._decorators_have_effect(statement, module) or self.in_code([statement.args], module)
            case ast.ClassDef():
                if statement.keywords or self._decorators_have_effect(statement, module):
                    return True
                if any(self._may_register_subclasses(base, module) for base in statement.bases):
                    return True
                return any(self.on_import(inner, module) for inner in statement.body)
            case ast.Assign() | ast.AnnAssign() | ast.Pass() | ast.Expr(value=ast.Constant()):
                return self.in_code([statement], module)
        return True

    def in_code(self, nodes: Iterable[ast.AST], module: Module) -> bool:
        """Say whether running `nodes` may do more than bind local names, and return or raise."""
        return any(self._in_node(node, module) for node in nodes)

    def is_exception(self, node: ast.expr, module: Module) -> bool:
        """Say whether a name stands for one of Python's exception classes, or for one of ours that extends one."""
        symbol, name = self._look_up(node, module)
        if symbol is None:
            builtin = getattr(builtins, name.removeprefix("builtins."), None)
            return isinstance(builtin, type) and issubclass(builtin, BaseException)
        home = self._tree.module(symbol.module)
        match home.definitions[symbol.name]:
            case [ast.ClassDef(bases=bases)] if not name:
                return any(self.is_exception(base, home) for base in bases)
        return False

    def _in_node(self, node: ast.AST, module: Module) -> bool:
        match node:
            case ast.Raise() | ast.Lambda() | ast.Attribute(value=ast.Name(id="self")):
                return False
            case ast.Expr() | ast.If() | ast.For() if is_harmless(node, module):
                return False
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return True
            case ast.Global() | ast.Nonlocal() | ast.AugAssign() | ast.With() | ast.Import() | ast.ImportFrom():
                return True
            case ast.Call(func=callee, keywords=keywords):
                runs_a_key = dotted_parts(callee) in (["min"], ["max"], ["sorted"]) and bool(keywords)
                if runs_a_key or not self._is_pure_callable(callee, module):
                    return True
        return self.in_code(ast.iter_child_nodes(node), module)

    def _decorators_have_effect(self, definition: Function | ast.ClassDef, module: Module) -> bool:
        for decorator in definition.decorator_list:
            callee = decorator.func if isinstance(decorator, ast.Call) else decorator
            if dotted_parts(callee)[1:] == ["setter"]:
                continue
            symbol, name = self._look_up(callee, module)
            if symbol or name not in _PURE_CALLABLES or self._in_node(decorator, module):
                return True
        return False

    def _may_register_subclasses(self, base: ast.expr, module: Module) -> bool:
        symbol, name = self._look_up(base, module)
        if symbol is None:
            return name.partition(".")[0] not in _LIBRARIES_WITH_PLAIN_BASES
        home = self._tree.module(symbol.module)
        match home.definitions[symbol.name]:
            case [ast.ClassDef(keywords=[], body=body, bases=bases)] if not name:
                has_hook = any(isinstance(inner, Function) and inner.name in _SUBCLASS_HOOKS for inner in body)
                return has_hook or any(self._may_register_subclasses(inner, home) for inner in bases)
        return True

    def _is_pure_callable(self, callee: ast.expr, module: Module) -> bool:
        symbol, name = self._look_up(callee, module)
        if symbol and not name:
            return self._is_pure_definition(symbol)
        if symbol is None and name in _PURE_CALLABLES:
            return True
        is_of_library = symbol is None and bool(name) and not name.startswith("builtins.")
        if is_of_library or not isinstance(callee, ast.Attribute):
            return False
        is_of_our_class = symbol is not None and self._is_class(symbol)
        return callee.attr in _PURE_METHODS and not is_of_our_class

    def _is_class(self, symbol: Symbol) -> bool:
        statements = self._tree.module(symbol.module).definitions[symbol.name]
        return any(isinstance(statement, ast.ClassDef) for statement in statements)

    def _is_pure_definition(self, symbol: Symbol) -> bool:
        """Say whether a call of one of our functions or classes only makes a value."""
        if symbol not in self._is_pure:
            self._is_pure[symbol] = False  # A function that calls itself is taken to have an effect.
            module = self._tree.module(symbol.module)
            match module.definitions[symbol.name]:
                case [ast.FunctionDef() as function] if not self._decorators_have_effect(function, module):
                    self._is_pure[symbol] = not self.in_code(function.body, module)
                case [ast.ClassDef() as node]:
                    has_pure_bases = all(self._is_pure_base(base, module) for base in node.bases)
                    self._is_pure[symbol] = has_pure_bases and not self.in_code(_construction(node.body), module)
        return self._is_pure[symbol]

    def _is_pure_base(self, base: ast.expr, module: Module) -> bool:
        symbol, name = self._look_up(base, module)
        return self._is_pure_definition(symbol) if symbol else name in _PURE_BASES

    def _look_up(self, node: ast.expr, module: Module) -> tuple[Symbol | None, str]:
        """Return our definition that a dotted name starts with and the rest of the name, or None and a library's name.

        A name that the module does not bind is given as a builtin's. Any other expression has an empty name.
        """
        parts = dotted_parts(node.value if isinstance(node, ast.Subscript) else node)
        if not parts:
            return None, ""
        if parts[0] in module.definitions:
            return Symbol(module.name, parts[0]), ".".join(parts[1:])
        if parts[0] not in module.imports:
            return None, ".".join(["builtins", *parts])
        symbol, rest = self._tree.resolve([*module.imports[parts[0]].split("."), *parts[1:]])
        if symbol and not symbol.name:
            return None, ".".join([symbol.module, *rest])
        return symbol, ".".join(rest)


def _construction(class_body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that run when an instance is made: those of its constructors and its validators."""
    statements = []
    for method in class_body:
        if isinstance(method, Function):
            is_validator = any("validator" in ast.unparse(decorator) for decorator in method.decorator_list)
            if is_validator or method.name in _CONSTRUCTORS:
                statements += method.body
    return statements
