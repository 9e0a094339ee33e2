"""The variants, and the check that they must pass."""

from dataclasses import replace

import numpy as np
import pytest

from threatscope.evaluation import validation_subset
from threatscope.packaging.accuracy_check import score_variant
from threatscope.packaging.score_agreement import Scores
from threatscope.packaging.variant_candidates import VariantCandidates
from threatscope.runtime.variant import NAMED_TARGETS

from builders import in_memory


@pytest.fixture(scope="module")
def candidates(bundle, dataset, images):
    return VariantCandidates(bundle, dataset, images)


@pytest.fixture(scope="module")
def reference(candidates, dataset, images):
    return score_variant(candidates.reference(), dataset.in_split("val"), images)


@pytest.mark.parametrize("name", ["int8", "int8-backbone", "cuda"])
def test_int8_and_half_precision_stay_close_and_have_thresholds_of_their_own(
    candidates, reference, dataset, images, name
):
    detector = candidates.for_target(NAMED_TARGETS[name])
    if name == "cuda":  # Half precision runs on a CPU too, slowly, but the backend does not choose it there.
        assert not detector.runner.half
        detector.runner.half = True
    scored = score_variant(detector, dataset.in_split("val"), images)
    assert scored.map50 == pytest.approx(reference.map50, abs=0.05)
    assert scored.detector.manifest.alarm != reference.detector.manifest.alarm
    assert (b"FakeQuantize" in scored.detector.bundle.files.get("model.xml", b"")) == (name != "cuda")


def with_logits(variant, images, threats, pd_loss=0.0):
    scores = Scores(*(1 / (1 + np.exp(-logits)) for logits in (images, threats)), review_threshold=0.1)
    return replace(variant, scores=scores, pd_review=variant.pd_review - pd_loss)


@pytest.mark.parametrize(
    ("count", "noise", "pd_loss", "is_accepted"),
    [
        (400, 0.3, 0.005, True),
        (400, 0.3, 0.02, False),
        (400, 0.05, 0.02, True),
        (400, 0.05, 0.03, False),
        (1000, 0.05, 0.02, False),
        (50, 0.05, 0.02, False),
    ],
)
def test_a_loss_counts_as_chance_only_if_it_is_small_and_many_scores_are_close(
    reference, count, noise, pd_loss, is_accepted
):
    rng = np.random.default_rng(0)
    logits = rng.uniform(-1, 3, count)
    moved = logits - 0.7 + rng.normal(0, noise, count)
    variant = with_logits(reference, moved, moved, pd_loss)
    reference = with_logits(reference, logits, logits)
    assert variant.scores_as_well_as(reference) == is_accepted
    assert variant.as_json(reference)["score_noise"] == (pytest.approx(noise, rel=0.1) if count >= 100 else None)


def test_threats_that_vanish_beside_a_stronger_one_are_no_chance(reference):
    logits = np.full(400, 3.0)
    variant = with_logits(reference, logits, np.append(np.full(4, -20.0), logits[4:]), pd_loss=0.01)
    assert not variant.scores_as_well_as(with_logits(reference, logits, logits))


def test_the_validation_subset_is_bounded_and_keeps_a_rare_class():
    names = [str(number) for number in range(5000)]
    boxes = [(name, "gun" if int(name) % 500 else "bomb", 0, 0, 9, 9) for name in names[:4000]]
    chosen = validation_subset.validation_subset(in_memory([{"name": name} for name in names], boxes, ("gun", "bomb")))
    assert 1000 < len(chosen.images) <= 1008
    assert (chosen.boxes["class"] == "bomb").sum() == 8
    assert len(chosen.images) - len(chosen.boxes) == pytest.approx(200, abs=40), "clean images keep their share"
