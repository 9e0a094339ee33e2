"""The forms in which names are compared. The data and the settings that refer to it must use the same."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import TypeVar

Value = TypeVar("Value")


def fold(text: str) -> str:
    """The form in which names are compared: people and file systems vary in case, spaces and accents' encoding."""
    return unicodedata.normalize("NFKC", " ".join(text.replace("\0", "").split())).casefold()


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", fold(text))


def attribute_name(heading: str) -> str:
    """The name of the column that a heading gives: `Scanner ID` is `scanner_id`."""
    return "_".join(words(heading))


def normalise_class_or_slice(name: str) -> str:
    """A slice as the data has it: `Scanner ID=A` is `scanner_id=a`. A class's name stays as it is."""
    column, equals, value = name.partition("=")
    return f"{attribute_name(column)}={fold(value)}" if equals else name


def normalise_slice_values(values: Mapping[str, str]) -> dict[str, str]:
    """Columns and their values as the data has them."""
    return {column: fold(value) for column, value in normalise_keys(values, attribute_name).items()}


def normalise_keys(values: Mapping[str, Value], normalise: Callable[[str], str]) -> dict[str, Value]:
    """The map with each key normalised. Raises ValueError if two keys then are one."""
    spellings: dict[str, str] = {}
    for key in values:
        if (earlier := spellings.setdefault(normalise(key), key)) != key:
            raise ValueError(f"{earlier!r} and {key!r} mean the same. Keep one of them.")
    return {normalised: values[key] for normalised, key in spellings.items()}
