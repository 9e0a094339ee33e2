"""The `evaluate` section of params.yaml."""

from typing import Annotated

from pydantic import Field

from threatscope.config.parts import Part
from threatscope.core.settings import Name, Section, Share


class Evaluate(Section):
    """How a model's metrics are computed and reported."""

    prevalence: Share = 0.01  # The share of units that hold a threat in service, for the expected precision.
    resamples: Annotated[int, Field(ge=200, le=100_000)] = 1000  # Of the bootstrap.
    blur: bool = True  # Whether the report blurs its pictures until they are clicked.
    metrics: dict[Name, Part] = {}  # The user's own metrics, by the names that reports and the gate use.
