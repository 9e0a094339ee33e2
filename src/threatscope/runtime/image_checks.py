"""The checks that an image is one which the model can judge. Each that fails gives a reason to refer the image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from threatscope.core.arrays import Pixels
from threatscope.core.decision import Reason
from threatscope.core.settings import Section
from threatscope.runtime.appearance import Appearance, measure_appearance
from threatscope.runtime.dense_regions import DenseRegion, find_dense_regions
from threatscope.runtime.familiarity import KnownImages

LIMITS_FILE = "checks.json"
KNOWN_IMAGES_FILE = "checks.safetensors"

Box = tuple[int, int, int, int]  # x1, y1, x2, y2


class Limits(Section):
    """The limits that `packaging.fit_checks` fitted to the validation images."""

    reasons: list[Reason]  # The checks that are on.
    outlier_score: float  # The highest that is familiar.
    qualities: dict[str, tuple[float, float]]  # The lowest and the highest that is familiar.
    dense_sides: dict[str, float]  # By kind of density, in pixels at the network's scale.


class CheckResult(NamedTuple):
    """Why the checks refer an image, and where it is opaque. Both are empty for an image that passes."""

    reasons: Sequence[Reason] = ()
    opaque_boxes_xyxy: Sequence[Box] = ()  # At the network's scale.


@dataclass(frozen=True)
class ImageChecks:
    """A bundle's checks for blank, opaque and unfamiliar images."""

    limits: Limits
    known: KnownImages

    def check(self, rgb: Pixels) -> CheckResult:
        """Measure and judge a whole image, (H, W, 3) at the network's scale."""
        if not self.limits.reasons:
            return CheckResult()
        appearance = measure_appearance(rgb)
        regions = find_dense_regions(rgb, self.limits.dense_sides) if "opaque" in self.limits.reasons else []
        return self.judge(appearance, self.known.outlier_score(appearance.histograms), regions)

    def judge(self, appearance: Appearance, outlier_score: float, regions: Sequence[DenseRegion]) -> CheckResult:
        """Compare what was measured in an image with the limits."""
        limits = self.limits
        if appearance.is_flat and "blank" in limits.reasons:
            return CheckResult(["blank"])  # That says all: a black image is opaque and unfamiliar too.
        reasons: list[Reason] = []
        boxes = []
        if "opaque" in limits.reasons:
            too_large = [region for region in regions if region.side > limits.dense_sides[region.kind]]
            boxes = _outermost_boxes([region.box_xyxy for region in too_large])
        if boxes:
            reasons.append("opaque")
        in_range = all(low <= appearance.qualities[name] <= high for name, (low, high) in limits.qualities.items())
        is_familiar = in_range and outlier_score <= limits.outlier_score
        if "unfamiliar" in limits.reasons and not is_familiar:
            reasons.append("unfamiliar")
        return CheckResult(reasons, boxes)

    def to_files(self) -> dict[str, bytes]:
        """Return the files in which a bundle stores the checks, by name."""
        return {LIMITS_FILE: self.limits.model_dump_json(indent=2).encode(), KNOWN_IMAGES_FILE: self.known.to_bytes()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self | None:
        """Read the checks from a bundle's files. Returns None if the bundle has no checks."""
        if LIMITS_FILE not in files:
            return None
        return cls(Limits.model_validate_json(files[LIMITS_FILE]), KnownImages.from_bytes(files[KNOWN_IMAGES_FILE]))


def _outermost_boxes(boxes: Sequence[Box]) -> list[Box]:
    """Return the boxes that lie inside no other, largest first. One region is often dense in several ways."""
    kept: list[Box] = []
    for x1, y1, x2, y2 in sorted(boxes, key=lambda box: (box[2] - box[0]) * (box[3] - box[1]), reverse=True):
        if not any(left <= x1 and top <= y1 and x2 <= right and y2 <= bottom for left, top, right, bottom in kept):
            kept.append((x1, y1, x2, y2))
    return kept
