"""A shortlist must lead to exactly the result that all candidates do."""

from pathlib import Path

import numpy as np
import pytest
import torch

from threatscope.config.networks import Network
from threatscope.core.preprocessing import Preprocessing
from threatscope.core.thresholds import OperatingPoint
from threatscope.models.candidates import CandidateBatch
from threatscope.models.shortlist import SHORTLIST_LENGTH, copy_to_host, shortlist
from threatscope.runtime.bundle import Bundle, Manifest
from threatscope.runtime.image_checks import CheckResult
from threatscope.runtime.inputs import PreparedImage
from threatscope.runtime.postprocessing import MAX_BOXES_BEFORE_NMS, Candidates, postprocess
from threatscope.runtime.results import ResultBuilder
from threatscope.runtime.tiling import Tile

PERSON, KNIFE, GUN = range(3)
GROUPS = [[PERSON], [KNIFE, GUN]]
RGB = np.zeros((64, 64, 3), np.uint8)
POINT = OperatingPoint(thresholds={"knife": 0.2, "gun": 0.2})
MANIFEST = Manifest(
    network=Network(),
    interface=Network().interface,
    classes=["person", "knife", "gun"],
    context=["person"],
    preprocessing=Preprocessing(image_size=64),
    synthetic=True,
    files={},
    alarm=POINT,
    review=POINT,
)
BUILDER = ResultBuilder(Bundle(Path(), MANIFEST, {}))
MIN_SCORE = BUILDER.min_score(faint=False)


def quiet_batch(images=1, count=1000, masks=False):
    """Candidates of all classes in no order, which score under 0.01. Some lie outside the image."""
    generator = torch.Generator().manual_seed(0)
    corners = 70 * torch.rand(images, count, 2, generator=generator)
    batch = CandidateBatch(
        torch.cat([corners, corners + 8], 2),
        0.01 * torch.rand(images, count, generator=generator),
        torch.randint(3, (images, count), generator=generator),
    )
    if not masks:
        return batch
    prototypes = torch.randn(images, 4, 16, 16, generator=generator).to(memory_format=torch.channels_last)
    return batch._replace(coefficients=torch.randn(images, count, 4, generator=generator), prototypes=prototypes)


def shortlisted(batch, min_score=MIN_SCORE):
    return copy_to_host(shortlist(batch, GROUPS), len(batch.scores), min_score)


def whole(batch):
    fields = [(field.float() if field.is_floating_point() else field).numpy() for field in batch if field is not None]
    return [Candidates(*image) for image in zip(*fields, strict=True)]


def decide(candidates):
    detections = postprocess(candidates, Tile(0, 0, RGB, (64, 64)), np.ones(2), MIN_SCORE, True, GROUPS)
    image = PreparedImage(RGB, (64, 64), CheckResult())
    return BUILDER.make_result("bag", image, detections, [candidates], faint=False), detections


def same_results(batch):
    """Return the images' results, having checked that the shortlists give those of all candidates."""
    results = []
    for ours, plain in zip(shortlisted(batch), whole(batch), strict=True):
        result, detections = decide(ours)
        wanted_result, wanted_detections = decide(plain)
        assert result == wanted_result
        np.testing.assert_equal(tuple(detections), tuple(wanted_detections))
        results.append(result)
    return results


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_results_are_the_same_for_any_number_of_boxes_with_tied_scores(masks, dtype):
    counts = [0, 1, 40, SHORTLIST_LENGTH - 1, SHORTLIST_LENGTH, SHORTLIST_LENGTH + 1, 0, 900]
    batch = quiet_batch(len(counts), masks=masks)
    rng = np.random.default_rng(0)
    for image, count in enumerate(counts):
        cells = rng.permutation(1000)[:count]
        batch.scores[image, cells] = torch.tensor(rng.choice([0.3, 0.5, 0.7], count)).float()
        batch.classes[image, cells] = GUN
    batch = CandidateBatch(*(field if field is None or field is batch.classes else field.to(dtype) for field in batch))
    assert {result.decision for result in same_results(batch)} == {"clear", "alarm"}
    lengths = [len(candidates.scores) for candidates in shortlisted(batch)]
    assert lengths == [2 * SHORTLIST_LENGTH if count < SHORTLIST_LENGTH else 1000 for count in counts]


@pytest.mark.parametrize("people", [SHORTLIST_LENGTH - 2, SHORTLIST_LENGTH, MAX_BOXES_BEFORE_NMS + 500])
def test_a_crowd_does_not_displace_a_gun(people):
    batch = quiet_batch(count=4000)
    batch.scores[0, :people] = 0.9
    batch.classes[0, :people] = PERSON
    batch.scores[0, -1] = 0.3
    batch.classes[0, -1] = GUN
    batch.boxes_xyxy[0, -1] = torch.tensor([1, 1, 9, 9])
    (result,) = same_results(batch)
    assert (result.decision, result.score) == ("alarm", pytest.approx(0.3))


@pytest.mark.parametrize("in_padding", [SHORTLIST_LENGTH - 1, SHORTLIST_LENGTH, SHORTLIST_LENGTH + 1])
@pytest.mark.parametrize(("score", "decision"), [(0.3, "alarm"), (0.1, "clear")])
def test_boxes_in_the_padding_hide_neither_a_threat_nor_the_best_score(in_padding, score, decision):
    batch = quiet_batch()
    batch.classes[0, : in_padding + 1] = GUN
    batch.scores[0, :in_padding] = 0.9
    batch.boxes_xyxy[0, :in_padding] = torch.tensor([70, 70, 80, 80])
    batch.scores[0, in_padding] = score
    batch.boxes_xyxy[0, in_padding] = torch.tensor([1, 1, 9, 9])
    (result,) = same_results(batch)
    assert (result.decision, result.score) == (decision, pytest.approx(score))


def test_faint_people_do_not_hide_the_best_threats_score():
    batch = quiet_batch(count=3000)
    batch.scores[batch.classes == PERSON] = 0.15
    (result,) = same_results(batch)
    assert result.score == batch.scores[batch.classes != PERSON].max()


def test_a_score_of_exactly_min_score_counts_towards_an_overflow():
    batch = quiet_batch()
    batch.scores[0, :600] = MIN_SCORE
    batch.classes[0, :600] = GUN
    (candidates,) = shortlisted(batch)
    assert (candidates.scores >= MIN_SCORE).sum() == 600


@pytest.mark.parametrize("count", [5, 1000])
def test_a_min_score_of_zero_gives_all_candidates_once_and_in_order(count):
    batch = quiet_batch(2, count, masks=True)
    for ours, plain in zip(shortlisted(batch, 0.0), whole(batch), strict=True):
        np.testing.assert_equal(tuple(ours), tuple(plain))
        assert ours.prototypes.strides == plain.prototypes.strides, "a mask's sum is rounded in the order of memory"


@pytest.mark.parametrize("cells", [[0], [999], list(range(600))], ids=["first", "last", "many"])
def test_a_nan_score_anywhere_raises_for_its_image_only(cells):
    batch = quiet_batch(2)
    batch.scores[1, cells] = torch.nan
    sound, broken = shortlisted(batch)
    assert decide(sound)[0].decision == "clear"
    with pytest.raises(FloatingPointError, match="scores"):
        decide(broken)


def test_a_nan_box_raises_only_if_it_scores_enough():
    batch = quiet_batch(2)
    batch.boxes_xyxy[:, 7] = torch.nan
    batch.scores[:, 7] = torch.tensor([0.1, 0.9])
    faint, confident = shortlisted(batch)
    assert decide(faint)[0].decision == "clear"
    with pytest.raises(FloatingPointError, match="boxes"):
        decide(confident)


def test_quiet_images_take_one_transfer_and_no_prototypes():
    batch = shortlist(quiet_batch(3, masks=True), GROUPS)
    # A tensor on the meta device has no data, so any transfer of it raises an error.
    unreadable = batch._replace(candidates=CandidateBatch(*(field.to("meta") for field in batch.candidates)))
    assert [candidates.prototypes.size for candidates in copy_to_host(unreadable, 2, MIN_SCORE)] == [0, 0]
