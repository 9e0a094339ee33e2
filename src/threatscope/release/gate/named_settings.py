"""Finds the classes and slices that the names in `gate.floors.named` and `gate.margins.named` mean."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from threatscope.config.names import fold, normalise_class_or_slice
from threatscope.core.errors import ThreatscopeError, format_list

# A part of the test set, by scope and name: ("class", "gun") or ("slice", "scanner=old").
Part = tuple[str, str]
Value = TypeVar("Value")


def resolve_named_settings(
    named: Mapping[str, Value], classes: Iterable[str], slices: Iterable[str], setting: str
) -> dict[Part, Value]:
    """Return the values of `named` by the class or slice that each name means. Letter case need not match.

    Raises ThreatscopeError, which names `setting`, if two names mean one part or if a name means none. Such a name
    would leave a class unguarded that its owner takes for guarded.
    """
    parts = [("class", name) for name in classes] + [("slice", name) for name in slices]
    parts_by_name = {name: _parts_called(name, parts) for name in named}
    if unknown := [name for name in named if not parts_by_name[name]]:
        known = format_list([name for _, name in parts], 30)
        raise ThreatscopeError(
            f"{setting} has {format_list(unknown)}, but the test images' classes and slices are {known}. "
            "Correct the name, or remove it."
        )
    names_by_part: dict[Part, str] = {}
    for name in named:
        for part in parts_by_name[name]:
            if names_by_part.setdefault(part, name) != name:
                raise ThreatscopeError(f"{setting} has both {names_by_part[part]!r} and {name!r}. Remove one.")
    return {part: named[name] for part, name in names_by_part.items()}


def _parts_called(name: str, parts: list[Part]) -> list[Part]:
    """Return the parts with exactly this name, or if there are none, those that have it in another spelling."""
    if exact := [(scope, part_name) for scope, part_name in parts if part_name == name]:
        return exact
    return [(scope, part_name) for scope, part_name in parts if _normalise(part_name) == _normalise(name)]


def _normalise(name: str) -> str:
    return fold(normalise_class_or_slice(name))
