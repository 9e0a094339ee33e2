"""The `package` section of params.yaml: the false-alarm budgets, and how a trained model is put to work."""

from typing import Annotated, Literal

from pydantic import Field

from threatscope.core.settings import Section, Share

Confidence = Annotated[float, Field(ge=0.5, lt=1)]


class Budget(Section):
    """What one decision may cost in false alarms."""

    pfa: Share  # The share of clean bags, people or images that may be raised.
    pfa_by_class: dict[str, Share] = {}  # A class that is listed here gets a threshold and a budget of its own.
    # Stands in for `pfa` when the validation split has no clean images.
    false_boxes: Annotated[float, Field(gt=0)]

    def shares(self, threats: list[str]) -> list[tuple[list[str], float]]:
        """Return each set of classes that shares a threshold, with its Pfa. Those not listed by class share `pfa`."""
        shares = [([name], pfa) for name, pfa in self.pfa_by_class.items() if name in threats]
        unlisted = [name for name in threats if name not in self.pfa_by_class]
        if unlisted:
            shares.append((unlisted, self.pfa))
        return shares


class Alarm(Budget):
    """The budget of the decision `alarm`."""

    pfa: Share = 0.05
    false_boxes: Annotated[float, Field(gt=0)] = 0.1


class Review(Budget):
    """The budget of the decision `review`, which covers alarms and referred images too."""

    pfa: Share = 0.2
    false_boxes: Annotated[float, Field(gt=0)] = 0.5


class Package(Section):
    """How trained weights become a bundle."""

    alarm: Alarm = Alarm()
    review: Review = Review()
    confidence: Confidence = 0.95  # That the budgets hold on new data.
    # Each value stands for a fixed order of variants, and the first that scores as well as PyTorch is served.
    runtime: Literal["auto", "cuda", "int8", "openvino", "torch"] = "auto"
    tile: Annotated[int, Field(ge=64)] | None = None  # An image with more pixels a side than this is scanned in tiles.
    checks: list[Literal["blank", "opaque", "unfamiliar"]] | None = None  # None: all, but `opaque` only for X-rays.
