"""Turns statements into tokens that leave out all that cannot change a result.

Local variables become numbers, imported names become what they stand for, and docstrings, annotations, log calls and
error messages are dropped. Any other syntax is kept, whether or not this module knows it. `ast.dump` would not do,
because its text differs between versions of Python.
"""

import ast
import re
from collections.abc import Iterable, Sequence

from threatscope.pipeline.fingerprints import tokens
from threatscope.pipeline.fingerprints.effects import Effects, imports_for_effect
from threatscope.pipeline.fingerprints.harmless import has_plain_decorators, is_harmless
from threatscope.pipeline.fingerprints.messages import is_prose, message_code
from threatscope.pipeline.fingerprints.scopes import Scope, function_scope, scope_of
from threatscope.pipeline.fingerprints.sources import (
    Comprehension,
    Function,
    Import,
    Module,
    SourceTree,
    Symbol,
    bound_names,
    dotted_parts,
    parameters_of,
)
from threatscope.pipeline.fingerprints.tokens import Callee, Token

_IGNORED_FIELDS = {"ctx", "kind", "type_comment"}
_VARIABLE_FIELDS = {"name", "rest"}  # In `except ... as name` and in the patterns of `match`.
_INTROSPECTION = {"globals", "locals", "eval", "exec"}
_FILE_NAME = re.compile(r"\w[\w/-]{0,80}\.\w{1,8}", re.ASCII)


class Normaliser:
    """Collects, in `tokens`, the normal form of one definition of `module`."""

    def __init__(self, tree: SourceTree, module: Module, effects: Effects) -> None:
        self.tokens: list[Token] = []
        self._tree = tree
        self._module = module
        self._effects = effects
        self._message_code: set[ast.AST] = set()
        self._scopes: list[Scope] = []
        self._variable_numbers: dict[tuple[Scope, str], int] = {}
        self._self_name: str | None = None
        self._method_name: str | None = None

    def add_statements(self, statements: Iterable[ast.stmt]) -> None:
        """Add statements, in order."""
        for statement in statements:
            if statement not in self._message_code and not is_harmless(statement, self._module):
                self._add(statement)

    def add_method(self, method: Function, class_body: Sequence[ast.stmt]) -> None:
        """Add one method of a top-level class."""
        self._scopes = [Scope(set(bound_names(class_body)), is_class=True)]
        if not any(dotted_parts(decorator) == ["staticmethod"] for decorator in method.decorator_list):
            self._self_name = next((first.arg for first in (*method.args.posonlyargs, *method.args.args)), None)
        self._method_name = method.name
        self.tokens.append(tokens.Attribute(method.name, is_declared=True))
        self._add_function(method, method.name)

    def add_class(self, definition: ast.ClassDef, body: Sequence[ast.stmt], with_types: bool) -> None:
        """Add a class's header, and the statements of `body`. The types of its fields are added on request."""
        self.tokens.append("class")
        self._add_name([definition.name], is_value=False)
        self._add([definition.decorator_list, definition.bases, definition.keywords])
        self._scopes.append(Scope(set(bound_names(definition.body)), is_class=True))
        self.tokens += map(tokens.Text, bound_names(body))  # The names of fields are data.
        for statement in body:
            self.add_statements([statement])
            if isinstance(statement, ast.AnnAssign) and (with_types or _is_special_field(statement.annotation)):
                self._add_type(statement.annotation)
        self._scopes.pop()
        self.tokens.append("end of class")

    def _add(self, node: object, is_value: bool = True) -> None:
        match node:
            case ast.Name() | ast.Attribute():
                self._add_lookup(node, is_value)
            case ast.Constant(value=str(text)):
                self._add_string(text)
            case ast.Constant():
                self.tokens.append(ascii(node.value))
            case ast.Call():
                self._add_call(node)
            case [ast.stmt(), *_]:
                self.tokens.append("[")
                self.add_statements(node)  # type: ignore[arg-type]
                self.tokens.append("]")
            case list():
                self.tokens.append("[")
                for element in node:
                    self._add(element)
                self.tokens.append("]")
            case ast.JoinedStr():
                self._add_formatted_string(node)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                self._add_comprehension(node)
            case ast.Lambda():
                self._add_function(node, None)
            case ast.stmt():
                self._add_statement(node)
            case ast.AST():
                self._add_fields(node)
            case _:
                self.tokens.append(ascii(node))

    def _add_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                is_known = not self._scopes and has_plain_decorators(statement)
                self._add_name([statement.name], is_value=False)
                self._add_function(statement, Symbol(self._module.name, statement.name) if is_known else None)
            case ast.ClassDef():
                self.add_class(statement, statement.body, with_types=True)
            case ast.Import() | ast.ImportFrom():
                self._add_import(statement)
            case ast.AnnAssign(value=None):
                pass
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._add_fields(ast.Assign([target], value))
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                self._add([ast.Name(name, ast.Load()) for name in names])
            case ast.Raise(exc=ast.Call() as call):
                self._add_fields(ast.Raise(self._without_message(call), statement.cause))
            case ast.Return(value=ast.Call() as call) if self._effects.is_exception(call.func, self._module):
                self._add_fields(ast.Return(self._without_message(call)))
            case _:
                self._add_fields(statement)

    def _without_message(self, call: ast.Call) -> ast.Call:
        arguments = [
            ast.Constant(None) if is_prose(argument) or argument in self._message_code else argument
            for argument in call.args
        ]
        return ast.Call(call.func, arguments, call.keywords)

    def _add_fields(self, node: ast.AST) -> None:
        """Add any node. Empty fields are left out, because newer versions of Python add some."""
        self.tokens.append(f"{type(node).__name__}(")
        for name, value in ast.iter_fields(node):
            if name in _IGNORED_FIELDS or value is None or value == []:
                continue
            self.tokens.append(f"{name}=")
            if isinstance(value, str) and name in _VARIABLE_FIELDS:
                self._add_name([value])
            elif name == "kwd_attrs":
                self.tokens += map(tokens.Text, value)
            else:
                self._add(value)
        self.tokens.append(")")

    def _add_function(self, function: Function | ast.Lambda, identity: Callee) -> None:
        signature = function.args
        groups: list[Sequence[ast.arg | None]]
        groups = [signature.posonlyargs, signature.args, [signature.vararg], signature.kwonlyargs, [signature.kwarg]]
        self.tokens.append(type(function).__name__)
        self._add([signature.defaults, signature.kw_defaults])
        if not isinstance(function, ast.Lambda):
            self._message_code |= message_code(function, self._module, self._effects)
            self._add(function.decorator_list)
            if not has_plain_decorators(function):
                annotations = [parameter.annotation for group in groups for parameter in group if parameter]
                self._add([*annotations, function.returns])
        self._scopes.append(function_scope(function, self._module))
        for group in groups:
            self._add([ast.Name(parameter.arg, ast.Load()) for parameter in group if parameter])
        self.tokens += [tokens.Parameter(name, identity) for name in parameters_of(function)]
        self._add(function.body)
        self._scopes.pop()

    def _add_comprehension(self, node: Comprehension) -> None:
        first, *others = node.generators
        self.tokens.append(type(node).__name__)
        self._add(first.iter)  # Python evaluates this one outside the comprehension's scope.
        self._scopes.append(Scope(set(bound_names(generator.target for generator in node.generators))))
        elements = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._add([first.target, first.ifs, first.is_async, others, elements])
        self._scopes.pop()

    def _add_call(self, call: ast.Call) -> None:
        match call:
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.JoinedStr() | ast.BinOp() | ast.Call(), *_]):
                self.tokens.append(tokens.AnyAttribute())
        self.tokens.append("Call(")
        self._add(call.func, is_value=False)
        callee: Callee = None
        match self.tokens[-1]:
            case tokens.Reference(symbol=callee) | tokens.Attribute(name=callee) | tokens.Library(dotted_name=callee):
                pass
        self._add(call.args)
        for keyword in call.keywords:
            self.tokens.append(tokens.Keyword(keyword.arg, callee))
            self._add(keyword.value)
        self.tokens.append(")")

    def _add_import(self, statement: Import) -> None:
        self.tokens += map(tokens.Library, imports_for_effect(statement, self._module, self._tree))
        for name, target, imported in self._module.import_bindings(statement):
            self.tokens.append(tokens.LazyImport(imported))
            if not self._scopes or name not in self._scopes[-1].imports:  # It is one of several that bind the name.
                self.tokens.append("import")
                self._add_name([name])
                self._add_global(target.split("."), is_value=True)

    def _add_lookup(self, node: ast.Name | ast.Attribute, is_value: bool) -> None:
        parts = dotted_parts(node)
        is_assigned = isinstance(node.ctx, ast.Store)
        if not parts and isinstance(node, ast.Attribute):
            self._add(node.value)
            self._add_attributes([node.attr], is_value)
        elif len(parts) > 1 and parts[0] == self._self_name:
            is_last = len(parts) == 2
            self._add_name(parts[:1])
            self.tokens.append(tokens.Attribute(parts[1], is_value or not is_last, is_declared=is_assigned and is_last))
            self._add_attributes(parts[2:], is_value)
        else:
            self._add_name(parts, is_value)

    def _add_name(self, parts: Sequence[str], is_value: bool = True) -> None:
        """Add a name, and the attributes that follow it."""
        name, *attributes = parts
        scope = scope_of(name, self._scopes)
        if scope is None:
            self._add_module_level_name(parts, is_value)
        elif name in scope.imports:
            self._add_global([*scope.imports[name].split("."), *attributes], is_value)
        elif scope.is_class:
            self.tokens.append(tokens.Text(name))
            # A class's body sees the module's name until it has bound its own, as in `size: int = size`.
            self._add_module_level_name(parts, is_value)
        else:
            number = self._variable_numbers.setdefault((scope, name), len(self._variable_numbers))
            self.tokens.append(f"variable {number}")
            self._add_attributes(attributes, is_value)

    def _add_module_level_name(self, parts: Sequence[str], is_value: bool) -> None:
        module = self._module
        name, *attributes = parts
        if name in module.imports:
            self._add_global([*module.imports[name].split("."), *attributes], is_value)
        if name in module.definitions:
            self.tokens.append(tokens.Reference(Symbol(module.name, name), is_value and not attributes))
            self._add_attributes(attributes, is_value)
        elif name not in module.imports:
            self._add_builtin(name)
            self._add_attributes(attributes, is_value)

    def _add_builtin(self, name: str) -> None:
        module = self._module
        if name == "__file__":
            siblings = sorted(module.path.parent.glob(f"{module.path.stem}.*"))
            self.tokens += [tokens.DataFile(path) for path in siblings if path.suffix in (".html", ".md")]
        elif name == "vars" and self._method_name != "__getstate__":  # pickle only puts the attributes back.
            self.tokens.append(tokens.AnyAttribute())
        elif name in _INTROSPECTION:  # Anything in the module may be used, under the name that it has.
            self.tokens += [tokens.AnyAttribute(), tokens.DataFile(module.path)]
            for known_name in sorted({*module.definitions, *module.imports}):
                self._add_module_level_name([known_name], is_value=True)
        self.tokens.append(tokens.Library(f"builtins.{name}"))

    def _add_global(self, parts: Sequence[str], is_value: bool) -> None:
        symbol, rest = self._tree.resolve(parts)
        if symbol is None:
            self.tokens.append(tokens.Library(".".join(rest)))
        else:
            self.tokens.append(tokens.Reference(symbol, is_value and not rest))
            self._add_attributes(rest, is_value)

    def _add_attributes(self, names: Sequence[str], is_value: bool) -> None:
        if "__dict__" in names:
            self.tokens.append(tokens.AnyAttribute())
        self.tokens += [tokens.Attribute(name, is_value=True) for name in names[:-1]]
        self.tokens += [tokens.Attribute(name, is_value) for name in names[-1:]]

    def _add_type(self, annotation: ast.expr) -> None:
        """Add an annotation that a library reads, and what the strings in it name."""
        self._add(annotation)
        for node in ast.walk(annotation):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                for word in re.findall(r"\w+", node.value, re.ASCII):
                    if word in self._module.definitions or word in self._module.imports:
                        self._add_module_level_name([word], is_value=True)

    def _add_formatted_string(self, node: ast.JoinedStr) -> None:
        """Add an f-string. Versions of Python differ in how they cut its constant text into pieces."""
        text = ""
        for piece in node.values:
            if isinstance(piece, ast.Constant):
                text += str(piece.value)
            else:
                self._add_string(text)
                self._add(piece)
                text = ""
        self._add_string(text)

    def _add_string(self, text: str) -> None:
        """Add a string, or the code or the file that it names."""
        if code_names := self._tree.named_by(text):
            for name in code_names:
                self._add_global(name.split("."), is_value=True)
            return
        self.tokens.append(tokens.Text(text))
        # A Python file that is named as a file is copied and not run, as MLflow's wrapper is.
        if _FILE_NAME.fullmatch(text) and not text.endswith(".py"):
            path = self._module.path.parent / text
            if path.is_file():
                self.tokens.append(tokens.DataFile(path))


def _is_special_field(annotation: ast.expr) -> bool:
    """Say whether an annotation changes what a dataclass does with its field."""
    return bool(re.search(r"\b(ClassVar|InitVar|KW_ONLY)\b", ast.unparse(annotation)))
