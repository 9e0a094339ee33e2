"""The variants, and the check that they must pass."""

from dataclasses import replace

import pytest

from threatscope.evaluation import validation_subset
from threatscope.packaging.accuracy_check import score_variant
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


def test_a_variant_that_clears_more_threats_does_not_score_as_well(reference):
    assert replace(reference, pd_review=reference.pd_review - 0.005).scores_as_well_as(reference)
    assert not replace(reference, pd_review=reference.pd_review - 0.02).scores_as_well_as(reference)


def test_the_validation_subset_is_bounded_and_keeps_a_rare_class():
    names = [str(number) for number in range(5000)]
    boxes = [(name, "gun" if int(name) % 500 else "bomb", 0, 0, 9, 9) for name in names[:4000]]
    chosen = validation_subset.validation_subset(in_memory([{"name": name} for name in names], boxes, ("gun", "bomb")))
    assert 1000 < len(chosen.images) <= 1008
    assert (chosen.boxes["class"] == "bomb").sum() == 8
    assert len(chosen.images) - len(chosen.boxes) == pytest.approx(200, abs=40), "clean images keep their share"
