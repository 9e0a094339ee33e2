"""The notes that go with a verdict, on what it does not cover."""

from collections.abc import Iterator

from threatscope.core.errors import format_list
from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.intervals import exact_interval
from threatscope.evaluation.result import MetricKey


def verdict_caveats(candidate: BoundedMetrics, confidence: float, test_set_uses: int | None) -> Iterator[str]:
    """Yield a note each, where it applies, on reuse of the test set, on its groups and on its rare classes."""
    evaluation = candidate.evaluation
    if test_set_uses == 0:
        yield "This is the first judgement on this test set."
    elif test_set_uses:
        tries = test_set_uses + 1
        yield (
            f"This is judgement number {tries:,} on this test set or an earlier state of it. If every candidate had "
            "been just worse than the gate allows, the chance that luck passes one could be about "
            f"{1 - confidence**tries:.0%}."
        )

    if evaluation.resampling.note:
        yield evaluation.resampling.note

    ties = candidate.threat_ties(MetricKey("pd"))
    if not ties.groups_count_in_full:
        groups = len(set(ties.groups.tolist()))
        # The one-sided Clopper-Pearson bound on the share of groups that fail, when none of these did.
        _, unseen_share = exact_interval(0, groups, 2 * confidence - 1)
        yield (
            f"The test threats come from {groups} groups (people or recordings). A fault that strikes whole groups "
            f"could have gone unseen if it strikes under {unseen_share:.0%} of them."
        )

    common, _ = candidate.common_classes(MetricKey("map50"))
    rare = [name for name, is_common in zip(evaluation.coco_matches.classes, common, strict=True) if not is_common]
    if rare:
        yield (
            f"Too rare to count in the bounds of mAP50: {format_list(rare)}. "
            "The observed figures of such a class must still keep its floors and its margin."
        )
