"""Finds the classes and slices that `floors.named` and `margins.named` mean."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from threatscope.config.names import fold, normalise_class_or_slice
from threatscope.core.errors import ThreatscopeError, format_list

Value = TypeVar("Value")


def resolve_named_settings(
    named: Mapping[str, Value], threats: Iterable[str], slices: Iterable[str], setting: str
) -> dict[tuple[str, str], Value]:
    """The values of `named`, by the scope and name of a class or slice. Letter case need not match.

    A name that means nothing would leave a class unguarded that its owner takes for guarded, so it is an error.
    """
    parts = [("class", name) for name in threats] + [("slice", name) for name in slices]
    meanings = {
        name: [part for part in parts if part[1] == name] or [part for part in parts if _plain(part[1]) == _plain(name)]
        for name in named
    }
    if unknown := [name for name, meant in meanings.items() if not meant]:
        known = format_list([name for _, name in parts], 30)
        raise ThreatscopeError(
            f"{setting} has {format_list(unknown)}, but the test images' classes and slices are {known}. "
            "Correct the name, or remove it."
        )
    written_as: dict[tuple[str, str], str] = {}
    for name, meant in meanings.items():
        for part in meant:
            if written_as.setdefault(part, name) != name:
                raise ThreatscopeError(f"{setting} has both {written_as[part]!r} and {name!r}. Remove one.")
    return {part: named[name] for part, name in written_as.items()}


def _plain(name: str) -> str:
    return fold(normalise_class_or_slice(name))
