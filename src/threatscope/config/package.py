"""The `package` section of params.yaml: the false-alarm budgets, and how a trained model is put to work."""

from typing import Annotated, Literal

from pydantic import Field

from threatscope.core.settings import Section, Share

Confidence = Annotated[float, Field(ge=0.5, lt=1)]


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
