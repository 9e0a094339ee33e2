"""Hashes reached code, with a number in place of each name that cannot matter.

These names do count, so renaming one reruns a stage needlessly:

- fields of classes, and all methods and attributes of a class that extends a library's (`nn.Module`, pydantic);
- a class, a method or an attribute whose name the stage also has in a string or a template, or uses on another object;
- what is looked up in a module that is imported by name;
- a parameter that a caller may pass by keyword, where that call cannot be tied to the function.

These changes are not seen: an effect hidden in the arguments of a log call; the name of a class or a function that is
read through `__name__`; and a rename of a method that at once switches every call of a library's method of that name.
"""

import hashlib
from collections import defaultdict

from threatscope.pipeline.fingerprints import tokens
from threatscope.pipeline.fingerprints.reachability import ReachedCode, is_called_implicitly
from threatscope.pipeline.fingerprints.sources import Function, Symbol, parameters_of
from threatscope.pipeline.fingerprints.tokens import Callee, Token


def hash_code(code: ReachedCode) -> str:
    """Return the SHA-256 of the code, in hexadecimal. It is the same on every machine and version of Python."""
    speller = _Speller(code)
    digest = hashlib.sha256()
    for unit in code.units:
        owner = code.symbols[unit.owner] if unit.owner else None
        words = [f"unit of {owner}", *filter(None, map(speller.spell, unit.tokens)), ""]
        digest.update("\n".join(words).encode())
    return digest.hexdigest()


class _Speller:
    """Decides which names matter in one stage's code, and gives each token the text that is hashed."""

    def __init__(self, code: ReachedCode) -> None:
        self._code = code
        self._renamable = _renamable_attributes(code)
        self._attribute_numbers: dict[str, int] = {}
        self._methods: dict[str, list[Function]] = defaultdict(list)
        for unit in code.units:
            if unit.owner and unit.method:
                self._methods[unit.method] += code.classes[unit.owner].methods[unit.method]
        keywords = [token for unit in code.units for token in unit.tokens if isinstance(token, tokens.Keyword)]
        untied = [keyword for keyword in keywords if self._positions(keyword) is None]
        self._untied_calls = {(keyword.callee, keyword.name) for keyword in untied}
        self._untied_keywords = {keyword.name for keyword in untied}
        # The keys of `**arguments` come from strings or fields. They may go to a function that is held in a variable.
        self._unpacks_blindly = any(keyword.name is None and self._may_be_any(keyword.callee) for keyword in untied)

    def spell(self, token: Token) -> str:
        """Return the token's text, which is empty if the token adds nothing."""
        match token:
            case str():
                return token
            case tokens.Attribute(name=name) if name in self._renamable:
                return f"attribute {self._attribute_numbers.setdefault(name, len(self._attribute_numbers))}"
            case tokens.Attribute():
                return f".{token.name}"
            case tokens.Reference(symbol=symbol):
                is_named_in_text = symbol in self._code.classes and symbol.name in self._code.texts
                return f"symbol {self._code.symbols[symbol]} {symbol.name if is_named_in_text else ''}"
            case tokens.Library():
                return f"library {token.dotted_name}"
            case tokens.Text():
                return ascii(token.text)
            case tokens.Keyword():
                return f"keyword {self._positions(token) or token.name}"
            case tokens.Parameter():
                return f"parameter {token.name if self._is_passed_by_name(token) else ''}"
            case tokens.DataFile():
                return f"file {hashlib.sha256(self._code.files[token.path]).hexdigest()}"
        return ""

    def _positions(self, keyword: tokens.Keyword) -> list[int] | None:
        """Return the keyword's place among the parameters of each function that the call may go to, if all have it."""
        signatures = [parameters_of(function) for function in self._functions(keyword.callee)]
        if keyword.name and signatures and all(keyword.name in names for names in signatures):
            return [names.index(keyword.name) for names in signatures]
        return None

    def _functions(self, callee: Callee) -> list[Function]:
        if not isinstance(callee, Symbol):
            return self._methods[callee] if callee in self._renamable else []
        if parts := self._code.classes.get(callee):
            return [] if parts.extends_library or "__new__" in parts.methods else parts.methods.get("__init__", [])
        function = self._code.definitions.function(callee)
        return [function] if function else []

    def _may_be_any(self, callee: Callee) -> bool:
        if isinstance(callee, Symbol):
            return callee not in self._code.classes and not self._functions(callee)
        return callee is None or callee == "functools.partial" or callee in self._code.values

    def _is_passed_by_name(self, parameter: tokens.Parameter) -> bool:
        name, function = parameter.name, parameter.function
        if function and ((function, name) in self._untied_calls or (function, None) in self._untied_calls):
            return True
        if not self._is_called_indirectly(function):
            return False
        may_be_unpacked = function == "__init__" or self._unpacks_blindly
        return name in self._untied_keywords or (may_be_unpacked and name in self._code.texts)

    def _is_called_indirectly(self, function: Callee) -> bool:
        if function is None or function in self._code.values:
            return True
        return isinstance(function, str) and function not in self._renamable


def _renamable_attributes(code: ReachedCode) -> set[str]:
    """Return the names of the methods and attributes that our own classes define, and that are nowhere data."""
    if code.has_computed_names:
        return set()
    ours, fixed = set[str](), set(code.texts)
    for unit in code.units:
        names = {token.name for token in unit.tokens if isinstance(token, tokens.Attribute) and token.is_declared}
        if unit.owner in code.open_classes:
            fixed |= names
        else:
            ours |= names
    return {name for name in ours - fixed if not is_called_implicitly(name)}
