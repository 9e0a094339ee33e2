"""Normalises the names of classes, columns and slices, so that the data and the settings compare them alike."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import TypeVar

Value = TypeVar("Value")


def fold(text: str) -> str:
    """Return the text in the form in which names are compared: case-folded, NFKC and with single spaces.

    People and file systems vary in case, in spacing and in how they encode accents.
    """
    return unicodedata.normalize("NFKC", " ".join(text.replace("\0", "").split())).casefold()


def words(text: str) -> list[str]:
    """Return the folded words of the text. Punctuation and underscores separate words."""
    return re.findall(r"[^\W_]+", fold(text))


def attribute_name(heading: str) -> str:
    """Return the column name for a table's heading: `Scanner ID` becomes `scanner_id`."""
    return "_".join(words(heading))


def normalise_class_or_slice(name: str) -> str:
    """Return a slice's name as the data spells it: `Scanner ID=A` becomes `scanner_id=a`.

    A name without `=` is a class, and is returned unchanged.
    """
    column, equals, value = name.partition("=")
    return f"{attribute_name(column)}={fold(value)}" if equals else name


def normalise_slice_values(values: Mapping[str, str]) -> dict[str, str]:
    """Return a map from slice columns to values, both spelt as the data spells them."""
    return {column: fold(value) for column, value in normalise_keys(values, attribute_name).items()}


def normalise_keys(values: Mapping[str, Value], normalise: Callable[[str], str]) -> dict[str, Value]:
    """Return the map with each key normalised. Raises ValueError if two keys become the same."""
    spellings: dict[str, str] = {}
    for key in values:
        earlier = spellings.setdefault(normalise(key), key)
        if earlier != key:
            raise ValueError(f"{earlier!r} and {key!r} mean the same. Keep one of them.")
    return {normalised: values[key] for normalised, key in spellings.items()}
