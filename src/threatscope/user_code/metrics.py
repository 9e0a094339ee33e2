"""Loads a user's metric: a function of three tables that returns one number."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from threatscope.config.parts import Part
from threatscope.user_code.loading import check_call, definition_error, load_part

INPUTS = ("images", "truth", "predictions")


def load_metric(part: Part) -> Callable[..., Any]:
    """Return the function that a part names, with the part's arguments filled in."""
    loaded = load_part(part)
    if inspect.isclass(loaded) or not callable(loaded):
        raise definition_error(part, f"a metric must be a function of ({', '.join(INPUTS)}), and this is not one.")
    check_call(part, loaded, INPUTS)
    return partial(loaded, **part.arguments)
