"""The thresholds of one decision, as a bundle stores them. `packaging.calibration` chooses them."""

from typing import Literal

from threatscope.core.settings import Section


class OperatingPoint(Section):
    """The score thresholds for `alarm` or for `review`, and the false-alarm budget that they were calibrated to."""

    thresholds: dict[str, float]  # By threat class. A score at or above it raises the decision.
    basis: Literal["pfa", "false-boxes", "given"] = "given"  # What the budget counts. Given thresholds have none.
    budget: float | None = None  # Of all classes together, in the unit that `basis` names.
    notes: list[str] = []  # What calibration could not show, for the user to read.
