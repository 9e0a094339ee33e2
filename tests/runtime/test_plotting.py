"""A result's arrays, pictures and `supervision.Detections`."""

import json
import os
import pickle
import shutil
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
from PIL import Image

from threatscope import Detection, Detector, ImageError, Result, ThreatscopeError, UsageError
from threatscope.core.boxes import mask_outlines

GUN = Detection("gun", 0.9, [10.0, 20.0, 30.0, 40.0])
KNIFE = Detection("knife", 0.4, [1.0, 2.0, 3.0, 4.0])
ALARM = Result("bag.png", "alarm", [GUN, KNIFE], size_wh=(60, 50), classes=("knife", "gun"))
REFERRED = replace(ALARM, decision="review", detections=[], reasons=["unfamiliar"])
ERROR = Result("<i>.png", "error", [], "the <u>file is empty")


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained.model("gema").bundle)


@pytest.fixture(scope="module")
def armed(trained, detector):
    """The path of an image that raises an alarm."""
    files = sorted(trained.raw("xray").rglob("*.jpg"))[:20]
    return next(result.source for result in detector.scan(files) if result.decision == "alarm")


def test_arrays_have_a_row_for_each_detection():
    assert ALARM.boxes_xyxy.tolist() == [GUN.box_xyxy, KNIFE.box_xyxy]
    assert ALARM.scores.tolist() == [0.9, 0.4]
    assert ALARM.class_ids.tolist() == [1, 0]
    assert ALARM.class_names.tolist() == ["gun", "knife"]


def test_empty_arrays_keep_their_shapes_and_kinds():
    arrays = [REFERRED.boxes_xyxy, REFERRED.scores, REFERRED.class_ids, REFERRED.class_names]
    assert [array.shape for array in arrays] == [(0, 4), (0,), (0,), (0,)]
    assert "".join(array.dtype.kind for array in arrays) == "ffiU"
    assert len(REFERRED.to_supervision()) == 0


@pytest.mark.parametrize("name", ["boxes_xyxy", "scores", "class_ids", "class_names", "plot", "to_supervision"])
def test_an_error_never_reads_as_no_threat(name):
    with pytest.raises(ImageError, match="may hold a threat: the <u>file is empty"):
        getattr(ERROR, name)()


def test_supervision_gets_boxes_classes_and_exact_masks():
    mask = np.zeros((50, 60), np.uint8)
    mask[20:40, 10:18] = mask[22:30, 24:30] = 1
    polygons = [outline.ravel().tolist() for outline in mask_outlines(mask)]
    result = replace(ALARM, detections=[replace(GUN, polygons=polygons), replace(KNIFE, polygons=[])])
    detections = result.to_supervision()
    np.testing.assert_array_equal(detections.mask, [mask, 0 * mask])
    np.testing.assert_array_equal(detections.xyxy, ALARM.boxes_xyxy)
    assert (detections.confidence.tolist(), detections.class_id.tolist()) == ([0.9, 0.4], [1, 0])
    assert detections["class_name"].tolist() == ["gun", "knife"]
    assert ALARM.to_supervision().mask is None


def test_supervisions_annotators_take_a_real_result(detector, armed):
    import supervision

    result = detector.scan(armed)[0]
    detections = result.to_supervision()
    assert [detector.manifest.classes[index] for index in detections.class_id] == result.class_names.tolist()
    drawn = supervision.MaskAnnotator().annotate(np.zeros((*result.size_wh[::-1], 3), np.uint8), detections)
    assert drawn.any()
    np.testing.assert_array_equal(drawn.any(2), detections.mask.any(0))


def test_a_missing_supervision_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(ThreatscopeError, match=r"threatscope\[supervision\]"):
        ALARM.to_supervision()


def test_plot_is_what_the_command_annotates(trained, detector, armed, cli, tmp_path):
    file = tmp_path / "bag.png"
    Image.open(armed).save(file)
    cli("scan", trained.model("gema").bundle, file, "--annotate", tmp_path / "out")
    wanted = np.asarray(Image.open(tmp_path / "out" / "bag.png"))
    pixels = detector.decode(file)
    assert (wanted != pixels).any()
    for result in detector.scan([file, file.read_bytes(), pixels, Image.open(file)]):
        np.testing.assert_array_equal(result.plot(), wanted)


def test_a_reused_buffer_does_not_change_the_picture(detector, armed):
    buffer = detector.decode(armed).copy()
    wanted = detector.scan(buffer)[0].plot()
    results = [*detector.scan(buffer), *detector.scan([buffer, buffer]), *detector.scan(buffer[None])]
    buffer[:] = 0
    for result in results:
        np.testing.assert_array_equal(result.plot(), wanted)


def test_a_file_is_found_from_any_folder_and_refused_once_it_has_changed(detector, armed, tmp_path, monkeypatch):
    file = tmp_path / "frame.jpg"
    shutil.copy(armed, file)
    os.utime(file, (0, 0))
    monkeypatch.chdir(tmp_path)
    result = next(detector.stream(["frame.jpg"]))
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).plot(), result.plot(armed))
    Image.open(armed).rotate(180).save(file)
    with pytest.raises(UsageError, match="has changed since it was scanned"):
        result.plot()
    assert "<img" not in result._repr_html_()
    assert "has changed" in result._repr_html_()
    file.unlink()
    with pytest.raises(UsageError, match="cannot be read again"):
        result.plot()


def test_streams_generators_large_batches_and_pickles_hold_no_pixels(detector, armed, monkeypatch):
    pixels = detector.decode(armed)
    kept = detector.scan(pixels)[0]
    assert len(pickle.dumps(kept)) < pixels.nbytes / 4
    monkeypatch.setattr("threatscope.runtime.detector.MOST_KEPT_BYTES", pixels.nbytes)
    unpickled = pickle.loads(pickle.dumps(kept))
    assert unpickled == kept
    results = [*detector.stream([pixels]), *detector.scan(iter([pixels])), *detector.scan([pixels] * 2), unpickled]
    for result in results:
        with pytest.raises(UsageError, match="holds no pixels"):
            result.plot()
        np.testing.assert_array_equal(result.plot(pixels), kept.plot())
    with pytest.raises(UsageError, match="was 160x160, but this image is 160x80"):
        unpickled.plot(pixels[:80])
    assert detector.scan_named([("served", pixels)])[0]._plotter is None
    assert json.loads(json.dumps(asdict(kept)))["decision"] == "alarm"


def test_a_notebook_shows_the_decision_the_reasons_and_text_as_text(detector):
    page = detector.scan(np.full((80, 80), 200, np.uint8))[0]._repr_html_()
    assert all(text in page for text in ("<strong>review<", "The image is flat", "data:image/jpeg;base64,"))
    page = ERROR._repr_html_()
    assert all(text in page for text in ("<strong>error<", "&lt;i&gt;.png", "the &lt;u&gt;file is empty"))
    assert "&lt;b&gt;gun" in replace(ALARM, detections=[replace(GUN, name="<b>gun")])._repr_html_()
