"""Finds all the code that can run from some entry points.

A top-level definition is reached when reached code names it. Types are not inferred, so a method is reached when its
class is, and reached code has its name after any dot, in any string or in a page template. A module that is used as a
value, or named in a string, is treated as a class is. The order in which code is found depends neither on names nor on
places in files, so it can stand in for the names.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from threatscope.pipeline.fingerprints import tokens
from threatscope.pipeline.fingerprints.definitions import ClassParts, Definitions
from threatscope.pipeline.fingerprints.sources import Symbol
from threatscope.pipeline.fingerprints.tokens import Token

# Libraries call these on any object that they are given, whatever its base class: files, mappings, data sources,
# optimisers and parsers' targets. A test traces real stages, and fails if they run a method that was not reached.
DUCK_TYPED_METHODS = frozenset(
    {
        *("read", "readinto", "readline", "readable", "write", "writable", "flush", "close", "closed", "fileno"),
        *("seek", "seekable", "tell", "keys", "values", "items", "get", "get_item", "get_length", "get_next"),
        *("forward", "step", "zero_grad", "state_dict", "load_state_dict", "start", "end", "data"),
    }
)
_TEMPLATE_COMMENT = re.compile(r"^[ \t]*\{#(?:(?!#\}).)*#\}\n|\{#.*?#\}", re.DOTALL | re.MULTILINE)
_TEMPLATE_CODE = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)


class Unit(NamedTuple):
    """A piece of reached code: a definition, one method of the class `owner`, or a module's effects."""

    owner: Symbol | None
    method: str | None
    tokens: list[Token]


class ReachedCode:
    """The code that `entry_points` can reach, and what that code says about names.

    `is_left_out(user, used)` says that the definition `user` is to be read as if it did not name `used`.
    """

    def __init__(
        self,
        definitions: Definitions,
        entry_points: Iterable[Symbol],
        is_left_out: Callable[[Symbol, Symbol], bool] = lambda _user, _used: False,
    ) -> None:
        self.definitions = definitions
        self._is_left_out = is_left_out
        self.units: list[Unit] = []
        self.symbols: dict[Symbol, int] = {}  # Numbered in the order of discovery.
        self.attributes: dict[str, int] = {}  # Every name that may be an attribute's, numbered in the same way.
        self.classes: dict[Symbol, ClassParts] = {}
        self.open_classes: set[Symbol] = set()  # A library may call any of their methods.
        self.texts: set[str] = set()  # Strings, fields, and the words of templates.
        self.values: set[Symbol | str] = set()  # Functions, classes and methods that are passed on, not just called.
        self.libraries: set[str] = set()
        self.files: dict[Path, bytes] = {}
        self.has_computed_names = False
        self._methods: set[tuple[Symbol, str]] = set()
        self._modules_as_values: list[str] = []
        self._imported: set[str] = set()
        self._new_effects: list[list[Token]] = []
        for symbol in entry_points:
            self._reach(symbol, is_value=False)
        self._follow_all()

    def _follow_all(self) -> None:
        followed = 0
        while followed < len(self.units) or self._new_effects:
            if followed == len(self.units):
                # Effects have no place in the order of discovery, so they are sorted by what they say.
                self.units += [Unit(None, None, effects) for effects in sorted(self._new_effects, key=_without_names)]
                self._new_effects = []
            for token in self.units[followed].tokens:
                if not isinstance(token, str):
                    self._follow(token)
            followed += 1

    def _follow(self, token: Token) -> None:
        match token:
            case tokens.Attribute():
                if token.is_value:
                    self.values.add(token.name)
                self._mention(token.name)
            case tokens.Reference():
                self._reach(token.symbol, token.is_value)
            case tokens.Library():
                self.libraries.add(token.dotted_name)
            case tokens.Text():
                self._mention_text(token.text)
            case tokens.DataFile():
                self._read_file(token.path)
            case tokens.LazyImport():
                self._import(token.dotted_name)
            case tokens.AnyAttribute():
                self.has_computed_names = True
                for symbol in list(self.classes):
                    self._open(symbol)

    def _reach(self, symbol: Symbol, is_value: bool) -> None:
        if symbol not in self.symbols:
            self.symbols[symbol] = len(self.symbols)
            self._import(symbol.module)
            if symbol.name:
                self._add_definition(symbol, with_types=False)
                self._reach_class(symbol)
            else:
                self._modules_as_values.append(symbol.module)
                for name in ["__getattr__", *self.attributes]:
                    self._reach_in_module(symbol.module, name)
        if is_value and symbol not in self.values:
            self.values.add(symbol)
            if symbol in self.classes:  # pydantic reads the types of any class that it is given.
                self._add_definition(symbol, with_types=True)

    def _add_definition(self, symbol: Symbol, with_types: bool) -> None:
        kept = [
            token
            for token in self.definitions.tokens(symbol, with_types)
            if not (isinstance(token, tokens.Reference) and self._is_left_out(symbol, token.symbol))
        ]
        self.units.append(Unit(symbol, None, kept))

    def _reach_class(self, symbol: Symbol) -> None:
        parts = self.definitions.class_parts(symbol)
        if parts is None:
            return
        self.classes[symbol] = parts
        if parts.extends_library or self.has_computed_names:
            self._open(symbol)
        for name in sorted(filter(is_called_implicitly, parts.methods)):
            self._reach_method(symbol, name)
        for name in sorted(parts.methods.keys() & self.attributes.keys(), key=self.attributes.__getitem__):
            self._reach_method(symbol, name)

    def _open(self, symbol: Symbol) -> None:
        """Reach all of a class and of its bases."""
        if symbol in self.open_classes:
            return
        self.open_classes.add(symbol)
        self._reach(symbol, is_value=True)
        for name in sorted(self.classes[symbol].methods):
            self._reach_method(symbol, name)
        for base in self.classes[symbol].bases:
            self._open(base)

    def _reach_method(self, symbol: Symbol, name: str) -> None:
        if (symbol, name) not in self._methods:
            self._methods.add((symbol, name))
            self.units.append(Unit(symbol, name, self.definitions.method_tokens(symbol, self.classes[symbol], name)))

    def _reach_in_module(self, module_name: str, name: str) -> None:
        module = self.definitions.tree.module(module_name)
        if name in module.definitions or name in module.imports:
            symbol, rest = self.definitions.tree.resolve([*module_name.split("."), name])
            member = tokens.Reference(symbol, is_value=True) if symbol else tokens.Library(".".join(rest))
            self.units.append(Unit(Symbol(module_name), None, [tokens.Text(name), member]))

    def _mention(self, name: str) -> None:
        if name in self.attributes:
            return
        self.attributes[name] = len(self.attributes)
        for symbol, parts in self.classes.items():
            if name in parts.methods:
                self._reach_method(symbol, name)
        for module in self._modules_as_values:
            self._reach_in_module(module, name)

    def _mention_text(self, text: str) -> None:
        """A string such as `size` or `image.size` may be given to `getattr` or to `attrgetter`."""
        if " " not in text:
            for word in text.split("."):
                self.texts.add(word)
                self._mention(word)

    def _read_file(self, path: Path) -> None:
        if path in self.files:
            return
        self.files[path] = path.read_bytes().replace(b"\r\n", b"\n")
        if path.suffix != ".html":
            return
        template = _TEMPLATE_COMMENT.sub("", self.files[path].decode())
        self.files[path] = template.encode()
        code = " ".join(_TEMPLATE_CODE.findall(template))
        for word in re.findall(r"\w+", code, re.ASCII):
            self._mention_text(word)
        for name in re.findall(r"[\w-]+\.\w+(?=[\"'])", code, re.ASCII):  # What it includes or extends.
            if path.with_name(name).is_file():
                self.units.append(Unit(None, None, [tokens.DataFile(path.with_name(name))]))

    def _import(self, dotted_name: str) -> None:
        """Note the effects of the modules along a dotted name, and of all that those import."""
        tree = self.definitions.tree
        if not dotted_name or dotted_name in self._imported:
            return
        self._imported.add(dotted_name)
        self._import(dotted_name.rpartition(".")[0])
        if tree.path_of(dotted_name):
            if effects := self.definitions.effect_tokens(dotted_name):
                self._new_effects.append(effects)
            for imported in tree.module(dotted_name).imported:
                self._import(imported)


def is_called_implicitly(method: str) -> bool:
    """Say whether Python or a library may call a method of this name, though no code of ours does."""
    return method.startswith("__") or method in DUCK_TYPED_METHODS


def _without_names(code: list[Token]) -> list[str]:
    kept = (str, tokens.Text, tokens.Library)
    return [ascii(token) if isinstance(token, kept) else type(token).__name__ for token in code]
