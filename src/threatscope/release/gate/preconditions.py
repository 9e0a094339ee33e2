"""The gate's checks on how the evidence came about. Their results go to `judge` as `other_checks`."""

from collections.abc import Mapping

import polars as pl

from threatscope.config.package import Package
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.splitting.seen_images import find_test_leakage
from threatscope.release.gate.result import Check


def check_data_validation(problem: str | None) -> Check:
    return Check.from_condition("data validation", problem is None, problem or "today's data passed")


def check_no_leak(who: str, seen: pl.DataFrame, dataset: Dataset, *ledgers: pl.DataFrame | None) -> Check:
    """`seen` lists the images that a model was trained and tuned on. `ledgers` are those of `find_test_leakage`."""
    name, found = f"{who} has not seen the test set", find_test_leakage(seen, dataset, *ledgers)
    return Check(name, "fail" if found.leaked else "inconclusive" if found.unverified else "pass", found.describe())


def check_budgets_are_current(points: Mapping[str, OperatingPoint], today: Package) -> list[Check]:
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
        checks.append(Check.from_condition(f"{decision} thresholds fit today's budget", fits, reason))
    return checks


def check_latency(milliseconds: float, budget: float) -> Check:
    reason = f"{milliseconds:.1f} ms an image on this machine, against a budget of {budget:g}"
    return Check.from_condition("latency", milliseconds <= budget, reason)


def check_device(lacks_gpu: bool) -> list[Check]:
    if not lacks_gpu:
        return []
    reason = "it was packaged for a GPU, and this machine has none to judge it on"
    return [Check("judged as it will be served", "inconclusive", reason)]
