"""The thresholds of one decision, as a bundle stores them."""

from typing import Literal

from threatscope.core.settings import Section


class OperatingPoint(Section):
    thresholds: dict[str, float]  # By threat class. A score at or above it raises the decision.
    basis: Literal["pfa", "false-boxes", "given"] = "given"
    budget: float | None = None  # Of all classes together, in the unit that `basis` names.
    notes: list[str] = []
