"""How results show themselves: as text in a terminal, and as HTML in a notebook."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any


class Table:
    """Rows of values under headings. Numbers are rounded for reading, and a list of two numbers is an interval."""

    def __init__(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self.headings = list(headings)
        self.rows = [[_format_cell(value) for value in row] for row in rows]

    def __str__(self) -> str:
        rows = [[escape_control_characters(cell) for cell in row] for row in [self.headings, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)) for row in rows]
        return "\n".join(line.rstrip() for line in lines)


Block = str | Table  # A line of text, or a table. An empty line separates paragraphs.


class Displayable(ABC):
    """A result that `print` shows as the command line does, and that a notebook shows as tables."""

    @abstractmethod
    def as_json(self) -> dict[str, Any]:
        """Return what the matching command prints with `--json`."""

    @abstractmethod
    def blocks(self) -> list[Block]:
        """Return the lines and tables that describe the result, from top to bottom."""

    def __str__(self) -> str:
        return as_text(self.blocks())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        from threatscope.core.pages import render

        return render(__file__, blocks=self.blocks(), picture=self._picture_uri())

    def _picture_uri(self) -> str | None:
        """Return a `data:` URI of a picture to show under the tables in a notebook, if the result has one."""
        return None


def as_text(blocks: Iterable[Block]) -> str:
    """Join lines and tables into text that is safe to print."""
    return "\n".join(escape_control_characters(block) if isinstance(block, str) else str(block) for block in blocks)


def escape_control_characters(text: str) -> str:
    """Write control characters as escapes, so that a name from a user's file cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, list):
        return " to ".join(map(_format_cell, value))
    if isinstance(value, float):
        return f"{value:.3f}"
    if type(value) is int:
        return f"{value:,}"
    return str(value)
