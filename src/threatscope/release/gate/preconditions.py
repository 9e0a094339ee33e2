"""The gate's checks that need more than test results. The caller passes them to `run_gate` as `other_checks`."""

from collections.abc import Mapping

import polars as pl

from threatscope.config.package import Package
from threatscope.core.errors import format_list
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.splitting.seen_images import count_without_group, find_test_leakage, unlisted_models
from threatscope.release.gate.result import Check

_SUM_TOLERANCE = 1e-12  # A budget is a floating-point sum of its classes' budgets.


def check_data_validation(problem: str | None) -> Check:
    """Check that today's data passed validation. `problem` says what is wrong with it, or is None."""
    return Check.from_condition("data validation", problem is None, problem or "today's data passed")


def check_no_leak(
    who: str, seen: pl.DataFrame, dataset: Dataset, *ledgers: pl.DataFrame | None, is_candidate: bool = True
) -> Check:
    """Check that a model has not seen the test split of `dataset`. It is inconclusive if that cannot be verified.

    `who` names the model, and `seen` lists the images that it was trained and tuned on. `ledgers` go to
    `find_test_leakage`. A teacher or a parent whose images are not known counts only against the candidate.
    """
    name = f"{who} has not seen the test set"
    leakage = find_test_leakage(seen, dataset, *ledgers)
    if leakage.leaked:
        return Check(name, "fail", leakage.describe())
    if leakage.unverified:
        return Check(name, "inconclusive", leakage.describe())
    if unknown := unlisted_models(seen):
        reason = (
            f"it has learnt from {format_list(unknown)}, which came without a list of the images that it has seen, "
            "so those may include test images. Name it by its registered version, or by the bundle/ of its audit, "
            "and train again with another train.seed"
        )
        return Check(name, "inconclusive" if is_candidate else "unjudged", reason)
    if count := count_without_group(seen, dataset):
        reason = f"{leakage.describe()}, but the groups of {count:,} images that it has seen are not known"
        return Check(name, "pass", reason)
    return Check(name, "pass", leakage.describe())


def check_budgets_are_current(points: Mapping[str, OperatingPoint], today: Package) -> list[Check]:
    """Check that the thresholds of `alarm` and `review` were chosen for budgets no looser than today's.

    An older version keeps the thresholds of its day, and params.yaml may have been tightened since.
    """
    checks = []
    for decision, budget in (("alarm", today.alarm), ("review", today.review)):
        point = points[decision]
        if point.basis == "false-boxes":
            allowed = budget.false_boxes
        else:
            allowed = sum(pfa for _, pfa in budget.shares(list(point.thresholds)))
        reason = f"they were chosen for a budget of {point.budget:g}, and today's is {allowed:g}"
        fits = (point.budget or 0) <= allowed + _SUM_TOLERANCE
        checks.append(Check.from_condition(f"{decision} thresholds fit today's budget", fits, reason))
    return checks


def check_latency(milliseconds: float, budget: float) -> Check:
    """Check the median time to scan an image against its budget. Both are in milliseconds."""
    reason = f"{milliseconds:.1f} ms an image on this machine, against a budget of {budget:g}"
    return Check.from_condition("latency", milliseconds <= budget, reason)


def check_device(lacks_gpu: bool) -> list[Check]:
    """Return an inconclusive check if a model that was packaged for a GPU was scored without one, and else none."""
    if not lacks_gpu:
        return []
    reason = "it was packaged for a GPU, and this machine has none to judge it on"
    return [Check("judged as it will be served", "inconclusive", reason)]
