"""The `gate` section of params.yaml: what a model must reach before it may go into service."""

from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from threatscope.config.names import normalise_class_or_slice, normalise_keys
from threatscope.config.package import Confidence
from threatscope.core.settings import Section

Score = Annotated[float, Field(ge=0, le=1)]
_NORMALISED_NAMES = AfterValidator(partial(normalise_keys, normalise=normalise_class_or_slice))
# A score for each class, or each slice such as `difficulty=hard`.
ByName = Annotated[dict[str, Score], _NORMALISED_NAMES]


class UnitFloors(Section):
    """The least share of threats or units that must be caught. A floor that is not set is the overall one."""

    pd: Score | None = None  # At the alarm threshold.
    pd_review: Score | None = None  # At the review threshold.

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_a_floor_on_pd(cls, setting: Any) -> Any:
        return {"pd": setting} if isinstance(setting, int | float) else setting


class PartFloors(UnitFloors):
    """The floors of a class or a slice."""

    map50: Score | None = None


class Floors(Section):
    """The least mAP50 and Pd that any model must reach: overall, on units, and on each class and slice."""

    map50: Score = 0.5
    pd: Score = 0.5  # At the alarm threshold.
    pd_review: Score | None = None  # Whatever raises an alarm is reviewed, so `pd` is a floor on this too.
    classes: PartFloors = PartFloors()
    slices: PartFloors = PartFloors()
    units: UnitFloors = UnitFloors()
    named: Annotated[dict[str, PartFloors], _NORMALISED_NAMES] = {}
    metrics: dict[str, Score] = {}  # On the user's own metrics, by their names in `evaluate.metrics`.


class Margins(Section):
    """How much worse than a champion the candidate may be, in mAP50 or in a rate. 0.05 is 5 percentage points."""

    overall: Score = 0.05
    classes: Score = 0.05
    slices: Score = 0.05
    named: ByName = {}


class Gate(Section):
    """The gate's criteria. `threatscope.release.gate.gate` lists the checks that use them."""

    floors: Floors = Floors()
    margins: Margins = Margins()
    confidence: Confidence = 0.95  # Of the one-sided bounds.
    least_threats: Annotated[int, Field(ge=1)] = 20  # In the test set. A class or slice with fewer is thin.
    latency_ms: Annotated[float, Field(gt=0)] | None = None  # The most that the median scan may take.
