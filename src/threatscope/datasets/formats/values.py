"""Parses the numbers, flags and sizes in label files, in the many ways that tools write them."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any


def is_true(value: Any) -> bool:
    """Return whether a flag is set. Tools write that as 1, 1.0, "1" or true."""
    return str(value).strip().lower() in ("1", "1.0", "true")


def is_model_score(value: Any) -> bool:
    """Return whether the value is strictly between 0 and 1. People's labels have no score, or 1, 0 or -1."""
    try:
        return bool(value) and 0 < parse_numbers([value])[0] < 1
    except ValueError:
        return False


def parse_numbers(values: Iterable[Any]) -> list[float]:
    """Return the values as finite floats. A decimal comma is allowed. Raises ValueError for anything else."""
    result = []
    for value in values:
        try:
            number = float(unicodedata.normalize("NFKC", value).replace(",", ".") if isinstance(value, str) else value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"{value!r} is not a number")
        result.append(number)
    return result


def declared_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Return the (width, height) that a label file states, or None. Tools write 0, or nothing, if it is unknown."""
    try:
        size = parse_numbers([width, height])
    except ValueError:
        return None
    return (size[0], size[1]) if min(size) > 0 else None


def extent(points: Sequence[float]) -> list[float]:
    """Return the box (x1, y1, x2, y2) around the points x, y, x, y, ..."""
    return [min(points[0::2]), min(points[1::2]), max(points[0::2]), max(points[1::2])]
