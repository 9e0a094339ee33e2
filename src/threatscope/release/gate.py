"""Decides whether a model may go into service. The burden of proof is on the candidate."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from threatscope.config.service import Gate
from threatscope.evaluation.comparison import Comparison
from threatscope.evaluation.evidence import Evidence
from threatscope.evaluation.operating_point import OperatingPoint
from threatscope.release.checks import against_champion, floors
from threatscope.release.judgement import Check, Judgement, verdict

__all__ = ["Check", "Judgement", "Rival", "judge", "verdict"]

_ORDER = ("fail", "inconclusive", "pass", "unjudged")


class Rival(NamedTuple):
    """A champion, scored on the candidate's test set with its own thresholds."""

    name: str  # As people know it, such as `gema/3`.
    evidence: Evidence


def judge(
    candidate: Evidence,
    points: Mapping[str, OperatingPoint],
    criteria: Gate,
    *,
    champion: Rival | None = None,
    earlier: Sequence[Rival] = (),
    other_checks: Sequence[Check] = (),
    test_set_uses: int | None = None,
    resamples: int = 1000,
) -> Judgement:
    """Judge `candidate`. It reads no file, and the same arguments give the same judgement.

    `points` has the candidate's `alarm` and `review` operating points, whose budgets it must keep to.
    `champion` is None for a first model. `earlier` has the other versions that were in service and still set the
    standard: all of them, because which is the best depends on the figure. Leave out the candidate itself, and
    versions that a rollback withdrew. `other_checks` are those that need more than evidence (see `preconditions`);
    they count in the verdict. `test_set_uses` is the number of earlier judgements on this test set.

    Raises ThreatscopeError if `criteria` names a class or slice that the test set's dataset does not have.
    """
    checks = [*other_checks, *floors(candidate, points["alarm"], criteria)]
    for rival in [champion, *earlier] if champion else earlier:
        checks += against_champion(Comparison.of(rival.evidence, candidate, resamples), criteria)
    return Judgement(
        verdict=verdict(checks),
        checks=sorted(checks, key=lambda check: _ORDER.index(check.result)),
        criteria=criteria.model_dump(mode="json"),
        test_set={
            "images": len(candidate.truth.images),
            "threats": len(candidate.outcomes.threats),
            "synthetic": candidate.truth.about.synthetic,
        },
        test_set_uses=test_set_uses,
    )
