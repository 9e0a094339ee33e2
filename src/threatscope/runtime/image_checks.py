"""The checks that an image is one which the model can judge. Each that fails gives a reason to refer the image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from threatscope.core.arrays import Pixels
from threatscope.core.decision import Reason
from threatscope.core.settings import Section
from threatscope.runtime.appearance import Appearance, measure_appearance
from threatscope.runtime.dense_regions import DenseRegion, dense_regions
from threatscope.runtime.familiarity import KnownImages

LIMITS_FILE, KNOWN_IMAGES_FILE = "checks.json", "checks.safetensors"


class Limits(Section):
    reasons: list[Reason]  # The checks that are on.
    outlier_score: float
    qualities: dict[str, tuple[float, float]]  # The lowest and the highest that is familiar.
    dense_sides: dict[str, float]  # By kind of density, in pixels at the network's scale.


class CheckResult(NamedTuple):
    reasons: Sequence[Reason] = ()
    opaque_boxes_xyxy: Sequence[tuple[int, int, int, int]] = ()  # At the network's scale.


@dataclass(frozen=True)
class ImageChecks:
    limits: Limits
    known: KnownImages

    def check(self, rgb: Pixels) -> CheckResult:
        """`rgb` is the whole image, (H, W, 3), at the network's scale."""
        if not self.limits.reasons:
            return CheckResult()
        appearance = measure_appearance(rgb)
        regions = dense_regions(rgb, self.limits.dense_sides) if "opaque" in self.limits.reasons else []
        return self.judge(appearance, self.known.outlier_score(appearance.histograms), regions)

    def judge(self, appearance: Appearance, outlier_score: float, regions: Sequence[DenseRegion]) -> CheckResult:
        """Compare what was measured in an image with the limits."""
        limits = self.limits
        if appearance.is_flat and "blank" in limits.reasons:
            return CheckResult(["blank"])  # That says all: a black image is opaque and unfamiliar too.
        reasons: list[Reason] = []
        boxes = []
        if "opaque" in limits.reasons:
            boxes = _outermost([region.box_xyxy for region in regions if region.side > limits.dense_sides[region.kind]])
        if boxes:
            reasons.append("opaque")
        in_range = all(low <= appearance.qualities[name] <= high for name, (low, high) in limits.qualities.items())
        if "unfamiliar" in limits.reasons and not (in_range and outlier_score <= limits.outlier_score):
            reasons.append("unfamiliar")
        return CheckResult(reasons, boxes)

    def to_files(self) -> dict[str, bytes]:
        return {LIMITS_FILE: self.limits.model_dump_json(indent=2).encode(), KNOWN_IMAGES_FILE: self.known.to_bytes()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self | None:
        """From a bundle's files. None if the bundle has no checks."""
        if LIMITS_FILE not in files:
            return None
        return cls(Limits.model_validate_json(files[LIMITS_FILE]), KnownImages.from_bytes(files[KNOWN_IMAGES_FILE]))


def _outermost(boxes: Sequence[tuple[int, int, int, int]]) -> list[tuple[int, int, int, int]]:
    """One region is often dense in several ways. Only its largest box is kept."""
    kept: list[tuple[int, int, int, int]] = []
    for x1, y1, x2, y2 in sorted(boxes, key=lambda box: (box[2] - box[0]) * (box[3] - box[1]), reverse=True):
        if not any(left <= x1 and top <= y1 and x2 <= right and y2 <= bottom for left, top, right, bottom in kept):
            kept.append((x1, y1, x2, y2))
    return kept
