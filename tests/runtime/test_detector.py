import json
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from threatscope import Detector
from threatscope.config.evaluation import Evaluate
from threatscope.core.boxes import iou
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, write_json
from threatscope.datasets.dataset import CORNERS, Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation.metrics import compute_metrics
from threatscope.evaluation.model_report import model_report
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.scoring import evaluate_model

from builders import encoded, predicted


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained.model("gema").bundle)


@pytest.fixture(scope="module")
def held_out(trained):
    test = Dataset.load(trained.derived("xray", "split")).in_split("test")
    return {
        trained.raw("xray") / name: test.boxes.filter(image=name).select(CORNERS).to_numpy()
        for name in test.images["name"]
    }


@pytest.fixture(scope="module")
def armed(detector, held_out):
    return next(Image.open(result.source) for result in detector.scan(held_out) if result.decision == "alarm")


def boxes(result):
    return np.array([detection.box_xyxy for detection in result.detections])


def test_it_has_learnt_boxes_and_masks(trained):
    figures = read_json(trained.model("gema").report / "metrics.json")
    assert figures["map50"] > 0.6
    assert figures["mask_map50"] > 0.3


def test_the_reports_counts_are_the_decisions_of_scan(trained, held_out, cli):
    folders = trained.model("gema")
    results = [json.loads(line) for line in cli("scan", folders.bundle, *held_out, "--json").out.splitlines()]
    decisions = Counter(result["decision"] for result in results)
    on_clean = Counter(
        result["decision"] for result, labels in zip(results, held_out.values(), strict=True) if not len(labels)
    )
    alarm, review = read_json(folders.report / "metrics.json")["decisions"]
    assert 0 < decisions["alarm"] < len(results)
    assert (alarm["images_raised"], review["images_raised"]) == (
        decisions["alarm"],
        decisions["alarm"] + decisions["review"],
    )
    assert (alarm["pfa"]["count"], review["pfa"]["count"]) == (
        on_clean["alarm"],
        on_clean["alarm"] + on_clean["review"],
    )
    caught = sum(
        any(
            detection["score"] >= alarm["thresholds"][detection["class"]]
            and iou(np.array(detection["box_xyxy"]), label) >= 0.3
            for detection in result["detections"]
        )
        for result, labels in zip(results, held_out.values(), strict=True)
        for label in labels
    )
    assert alarm["pd"]["count"] == caught
    assert f"{caught} of {alarm['pd']['of']}" in (folders.report / "report.html").read_text()
    assert all(detection["polygons"] is not None for result in results for detection in result["detections"])


def test_every_form_of_an_image_gives_the_same_boxes_whatever_its_neighbours(detector, armed):
    exif = Image.Exif()
    exif[274] = 6
    turned = encoded(armed.transpose(Image.Transpose.ROTATE_90), exif=exif)
    forms = [
        armed.filename,
        np.zeros((30, 500), np.uint8),
        encoded(armed),
        armed,
        np.asarray(armed),
        np.asarray(armed).astype(np.uint16) * 257,
        turned,
    ]
    first, _, *others = detector.scan(forms)
    for result in (*others, *detector.scan(armed.filename)):
        np.testing.assert_allclose(boxes(result), boxes(first), atol=0.02)
    (large,) = detector.scan(armed.resize((800, 800), Image.Resampling.NEAREST))
    assert iou(boxes(large)[0] / 5, boxes(first)).max() > 0.9


def test_any_readable_image_gets_a_decision_and_no_other_is_clear(detector, tmp_path, cli, trained):
    thin = [np.full(shape, 255, np.uint8) for shape in ((1, 1), (1, 5000), (5000, 1, 3))]
    assert "error" not in {result.decision for result in detector.scan(thin)}
    bad = [b"", b"text", tmp_path / "missing.png", np.zeros((0, 3)), np.full((4, 4), np.nan), None]
    assert {result.decision for result in detector.scan(bad)} == {"error"}
    (tmp_path / "broken.jpg").write_bytes(b"x")
    done = cli("scan", trained.model("gema").bundle, tmp_path, "--json")
    assert (done.status, json.loads(done.out)["decision"]) == (1, "error")


def test_what_the_model_cannot_judge_is_never_clear(detector, held_out):
    path, (box,) = next((path, labels) for path, labels in held_out.items() if len(labels) == 1)
    rgb = np.array(Image.open(path).resize((320, 320), Image.Resampling.NEAREST))
    x1, y1, x2, y2 = plate = (2 * box + [-20, -20, 20, 20]).clip(0, 320).astype(int)
    covered = rgb.copy()
    covered[y1:y2, x1:x2] = 0
    black, swapped, hidden = detector.scan([0 * rgb, rgb[..., ::-1], covered])
    assert (black.reasons, "unfamiliar" in swapped.reasons, "opaque" in hidden.reasons) == (["blank"], True, True)
    assert "clear" not in {black.decision, swapped.decision, hidden.decision}
    assert hidden.as_json()["opaque_boxes_xyxy"] == [pytest.approx(plate, abs=8)]


def test_the_score_is_the_best_threats_whatever_the_decision(detector, held_out):
    results = detector.scan(held_out)
    assert sum(bool(result.reasons) for result in results) <= 0.05 * len(results)
    assert {"clear", "alarm"} <= {result.decision for result in results}
    for result, detections in zip(results, detector.predict(held_out), strict=True):
        assert result.as_json()["score"] == pytest.approx(detections.scores.max(initial=0), abs=0.001)


def test_evaluation_counts_the_referrals_that_scanning_makes(detector, trained):
    test, original = (
        Dataset.load(trained.derived("xray", "split")).in_split("test"),
        Shards(trained.derived("xray", "original")),
    )
    clean = test.images.filter(~test.has_threat())["sha256"]
    spoiled = dict.fromkeys(clean[:7], encoded(Image.new("RGB", (160, 160))))
    shards = SimpleNamespace(read_bytes=lambda sha256: spoiled.get(sha256) or original.read_bytes(sha256))
    figures = compute_metrics(
        evaluate_model(detector, test, shards), detector.bundle.operating_points, Evaluate(resamples=200)
    )
    results = detector.scan(map(shards.read_bytes, clean))
    referrals = {entry["reason"]: entry["clean"]["count"] for entry in figures["referrals"]}
    assert (referrals["blank"], referrals["any"]) == (7, sum(bool(result.reasons) for result in results))
    assert figures["decisions"][1]["pfa"]["count"] == sum(result.decision != "clear" for result in results)


def test_an_image_that_a_scan_refuses_for_its_window_is_scored_as_referred_and_uncaught(detector, armed, caplog):
    steps = detector.manifest.preprocessing.model_copy(update={"window": [0, 4095]})
    twelve_bits = Detector(detector.bundle.with_changes(detector.bundle.files, preprocessing=steps), detector.runner)
    images = [np.asarray(armed).astype(np.uint16) * factor for factor in (257, 16)]
    assert [result.decision for result in twelve_bits.scan(images)] == ["error", "alarm"]
    clipped, sound = twelve_bits.predict(images)
    assert (len(clipped.scores), bool(clipped.reasons), bool(sound.reasons)) == (0, True, False)
    assert "clips or flattens 1 of these images" in caplog.text


def test_frames_that_share_one_buffer_are_each_scanned(detector, armed):
    frames = [np.asarray(armed), np.zeros_like(armed)] * 3

    def camera(buffer):
        for frame in frames:
            if isinstance(buffer, Image.Image):
                buffer.paste(Image.fromarray(frame))
            else:
                buffer[:] = frame
            yield buffer

    for buffer in (np.empty_like(armed), Image.new("RGB", armed.size)):
        assert [result.reasons for result in detector.stream(camera(buffer))] == [[], ["blank"]] * 3


def test_context_raises_no_alarm(trained, armed, tmp_path):
    shutil.copytree(trained.model("gema").bundle, tmp_path, dirs_exist_ok=True)
    manifest = read_json(tmp_path / "bundle.json")
    write_json(tmp_path / "bundle.json", manifest | {"context": manifest["classes"]})
    (result,) = Detector.load(tmp_path).scan(armed)
    assert (result.decision, bool(result.detections)) == ("clear", True)


def test_a_newer_or_altered_bundle_is_refused(trained, tmp_path):
    shutil.copytree(trained.model("gema").bundle, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    with pytest.raises(ThreatscopeError, match="not the file that was packaged"):
        Detector.load(tmp_path)
    write_json(tmp_path / "bundle.json", {"format": 99})
    with pytest.raises(ThreatscopeError, match="Upgrade threatscope"):
        Detector.load(tmp_path)


def test_explain_writes_pictures(trained, armed, tmp_path, cli):
    bundle = trained.model("gema").bundle
    for options in ([], ["--method", "gradcam++"], ["--layer", 0]):
        written = cli("explain", bundle, armed.filename, tmp_path, *options).out.split()[0]
        assert np.asarray(Image.open(written)).std() > 10
    assert cli("explain", bundle, armed.filename, tmp_path, "--layer", 99).status == 2


def test_the_report_stands_alone_and_blurs_its_pictures(trained, detector):
    test, original = (
        Dataset.load(trained.derived("xray", "split")).in_split("test"),
        Shards(trained.derived("xray", "original")),
    )
    # With no predictions, every threat is a miss to show.
    evaluation = EvaluationResult(test, predicted([]), detector.bundle.rule)
    figures = compute_metrics(evaluation, detector.bundle.operating_points, Evaluate(resamples=200))
    page, bare = (model_report("gema", evaluation, figures, {}, pixels) for pixels in (original.pixels, None))
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert page.count('type="checkbox"') == page.count("<img") > 0
    assert "data:image" not in bare
    assert page.index("Not judged yet") < page.index("<svg")
