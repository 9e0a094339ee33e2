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
    """Floors on the share of threats or units caught. One that is not set is the overall one."""

    pd: Score | None = None
    pd_review: Score | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_a_floor_on_pd(cls, given: Any) -> Any:
        return {"pd": given} if isinstance(given, int | float) else given


class PartFloors(UnitFloors):
    """The floors of a class or a slice."""

    map50: Score | None = None


class Floors(Section):
    map50: Score = 0.5
    pd: Score = 0.5  # At the alarm threshold.
    pd_review: Score | None = None  # Whatever raises an alarm is reviewed, so `pd` is a floor on this too.
    classes: PartFloors = PartFloors()
    slices: PartFloors = PartFloors()
    units: UnitFloors = UnitFloors()
    named: Annotated[dict[str, PartFloors], _NORMALISED_NAMES] = {}


class Margins(Section):
    overall: Score = 0.05
    classes: Score = 0.05
    slices: Score = 0.05
    named: ByName = {}


class Gate(Section):
    floors: Floors = Floors()
    margins: Margins = Margins()
    confidence: Confidence = 0.95
    least_threats: Annotated[int, Field(ge=1)] = 20
    latency_ms: Annotated[float, Field(gt=0)] | None = None
