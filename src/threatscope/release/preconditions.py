"""The gate's checks on how the evidence came about. Their results go to `judge` as `other_checks`."""

from collections.abc import Mapping

import polars as pl

from threatscope.config.service import Package
from threatscope.data.dataset import Dataset
from threatscope.errors import listing
from threatscope.evaluation.operating_point import OperatingPoint
from threatscope.release.judgement import Check


def validation(problem: str | None) -> Check:
    return Check.of("data validation", problem is None, problem or "today's data passed")


def unseen(who: str, seen: pl.DataFrame, dataset: Dataset) -> Check:
    """`seen` has the `sha256`, `group` and `unit` of the images that a model was trained and tuned on."""
    known = pl.col("sha256").is_in(seen["sha256"].implode())
    ties = [pl.col("copies").is_in(dataset.images.filter(known)["copies"].implode())]
    ties += [pl.col(tie).is_in(seen[tie].drop_nulls().implode()) for tie in ("group", "unit")]
    leaked = dataset.part("test").images.filter(pl.any_horizontal(ties))["name"]
    reason = f"it has seen {len(leaked)} test images, their copies or their groups: {listing(leaked, 3)}"
    return Check.of(
        f"{who} has not seen the test set",
        leaked.is_empty(),
        reason if len(leaked) else "no image, copy or group in common",
    )


def budgets_are_current(points: Mapping[str, OperatingPoint], today: Package) -> list[Check]:
    """An older version keeps the thresholds of its day, which may be looser than params.yaml allows now."""
    checks = []
    for decision, budget in (("alarm", today.alarm), ("review", today.review)):
        point = points[decision]
        if point.basis == "false-boxes":
            allowed = budget.false_boxes
        else:
            allowed = sum(pfa for _, pfa in budget.shares(list(point.thresholds)))
        reason = f"they were chosen for a budget of {point.budget:g}, and today's is {allowed:g}"
        fits = (point.budget or 0) <= allowed + 1e-12
        checks.append(Check.of(f"{decision} thresholds fit today's budget", fits, reason))
    return checks


def latency(milliseconds: float, budget: float) -> Check:
    reason = f"{milliseconds:.1f} ms an image on this machine, against a budget of {budget:g}"
    return Check.of("latency", milliseconds <= budget, reason)


def as_served(lacks_gpu: bool) -> list[Check]:
    if not lacks_gpu:
        return []
    reason = "it was packaged for a GPU, and this machine has none to judge it on"
    return [Check("judged as it will be served", "inconclusive", reason)]
