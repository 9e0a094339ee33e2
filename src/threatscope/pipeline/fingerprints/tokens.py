"""The tokens of normalised code. A plain string is syntax. The other kinds hold a name, which may not matter."""

from dataclasses import dataclass
from pathlib import Path

from threatscope.pipeline.fingerprints.sources import Symbol

# A function is known by its symbol, and a method by its name. None stands for one that cannot be identified.
Callee = Symbol | str | None


@dataclass(slots=True)
class Reference:
    """A use of a top-level name. With `is_value`, the object is passed on, so that other code may call it."""

    symbol: Symbol
    is_value: bool


@dataclass(slots=True)
class Library:
    """A use of something that is imported from outside the source tree, by its full dotted name."""

    dotted_name: str


@dataclass(slots=True)
class Attribute:
    """The name of a method or an attribute. With `is_declared`, the class around it defines that name here."""

    name: str
    is_value: bool = False
    is_declared: bool = False


@dataclass(slots=True)
class Text:
    """A string, or a name that is data, such as a field of a dataclass. It may name an attribute too."""

    text: str


@dataclass(slots=True)
class Keyword:
    """The name of a keyword argument, or None for `**arguments`."""

    name: str | None
    callee: Callee


@dataclass(slots=True)
class Parameter:
    """A parameter that could be passed by keyword."""

    name: str
    function: Callee


@dataclass(slots=True)
class DataFile:
    """A file beside the code that the code reads, such as a page template."""

    path: Path


@dataclass(slots=True)
class LazyImport:
    """An import inside a function. It adds nothing to the hash, but the module's effects do."""

    dotted_name: str


@dataclass(slots=True)
class AnyAttribute:
    """A lookup by a computed name, after which every method may be called and every name may matter."""


Token = str | Reference | Library | Attribute | Text | Keyword | Parameter | DataFile | LazyImport | AnyAttribute
