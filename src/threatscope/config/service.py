"""How a trained model is put to work and judged: its false-alarm budget, its report and its gate."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from threatscope.config.names import class_or_slice, with_keys
from threatscope.core.settings import Section, Share

Score = Annotated[float, Field(ge=0, le=1)]
Confidence = Annotated[float, Field(ge=0.5, lt=1)]
_NORMALISED_NAMES = AfterValidator(partial(with_keys, normalise=class_or_slice))
# A score for each class, or each slice such as `difficulty=hard`.
ByName = Annotated[dict[str, Score], _NORMALISED_NAMES]


class Budget(Section):
    """What one decision may cost in false alarms."""

    pfa: Share
    pfa_by_class: dict[str, Share] = {}
    # Stands in for `pfa` when the validation split has no clean images.
    false_boxes: Annotated[float, Field(gt=0)]

    def shares(self, threats: list[str]) -> list[tuple[list[str], float]]:
        """Classes that share a threshold, and their Pfa. Those without one of their own share `pfa`."""
        rest = [name for name in threats if name not in self.pfa_by_class]
        own = [([name], pfa) for name, pfa in self.pfa_by_class.items() if name in threats]
        return [*own, (rest, self.pfa)] if rest else own


class Alarm(Budget):
    pfa: Share = 0.05
    false_boxes: Annotated[float, Field(gt=0)] = 0.1


class Review(Budget):
    pfa: Share = 0.2
    false_boxes: Annotated[float, Field(gt=0)] = 0.5


class Package(Section):
    alarm: Alarm = Alarm()
    review: Review = Review()
    confidence: Confidence = 0.95
    runtime: Literal["auto", "cuda", "int8", "openvino", "torch"] = "auto"
    tile: Annotated[int, Field(ge=64)] | None = None
    checks: list[Literal["blank", "opaque", "unfamiliar"]] | None = None  # None: all, but `opaque` only for X-rays.


class Evaluate(Section):
    prevalence: Share = 0.01
    resamples: Annotated[int, Field(ge=200, le=100_000)] = 1000
    blur: bool = True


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
