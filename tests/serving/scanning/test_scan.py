import csv
import io
import json
import shutil
import time
import zipfile

import av
import boto3
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from threatscope import Detector
from threatscope.core.files import read_json
from threatscope.core.results import Result
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.formats.file_tree import list_files
from threatscope.io.annotation import REFERRED
from threatscope.io.review_tags import remove_tag
from threatscope.pipeline.project.create import copy_template

from builders import encoded
from projects import run_stages


def video(path, scenes, codec="h264", rotation=0):
    """`scenes` are results, each with its number of frames at 10 a second."""
    with av.open(path, "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as file:
        file.metadata["title"] = "filmed at gate 7"
        stream = file.add_stream(codec, 10, {"crf": "10", "g": "1"}, width=160, height=160, bit_rate=4_000_000)
        if rotation:
            stream.set_display_rotation(rotation)
        for result, frames in scenes:
            pixels = np.ascontiguousarray(np.rot90(np.asarray(Image.open(result.source)), -rotation // 90))
            for _ in range(frames):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    return path


def inside(pixels, box_xyxy):
    x1, y1, x2, y2 = map(round, box_xyxy)
    return np.asarray(pixels)[y1:y2, x1:x2]


def test_csv_and_coco_hold_what_json_does_and_names_stay_text(scan, cli, bags, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(bags["alarm"][0].source, "=1+1.jpg")
    done = scan("=1+1.jpg", bags["clear"][0].source, "gone.png", "--csv", "out/t.csv", "--coco", "out/t.json")
    assert (done.status, [result["decision"] for result in done.results]) == (1, ["alarm", "clear", "error"])
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out" / "t.csv").read_text("utf-8-sig"))))
    detections = done.results[0]["detections"]
    assert [(row["source"], float(row["x2"])) for row in rows[:-2]] == [
        ("'=1+1.jpg", detection["box_xyxy"][2]) for detection in detections
    ]
    assert [(row["decision"], bool(row["error"])) for row in rows[-2:]] == [("clear", False), ("error", True)]
    coco = COCO(tmp_path / "out" / "t.json")
    assert (len(coco.imgs), [image["score"] for image in coco.anns.values()]) == (
        2,
        [image["score"] for image in detections],
    )


def test_scoring_a_scans_file_gives_the_map_of_the_report(scan, cli, trained, tmp_path):
    def score(path):
        return json.loads(cli("score", trained.raw("xray"), path, "--resamples", 200, "--json").out)

    names = Dataset.load(trained.derived("xray", "split")).in_split("test").images["name"]
    scan(*(trained.raw("xray") / name for name in names), "--coco", tmp_path / "scan.json")
    figures, report = score(tmp_path / "scan.json"), read_json(trained.model("gema").report / "metrics.json")
    assert [figures[key] for key in ("images", "map50")] == pytest.approx([len(names), report["map50"]], abs=0.002)
    assert figures["notes"][0].startswith(f"The scan did not read {400 - len(names)} of the truth's 400 images")

    listed = [box for box in read_json(tmp_path / "scan.json")["annotations"] if box["score"] >= 0.25]
    (tmp_path / "cut.json").write_text(json.dumps(listed))
    assert "If they were cut at a threshold" in score(tmp_path / "cut.json")["notes"][0]


def test_a_redacted_copy_hides_threats_and_keeps_nothing_else_of_the_file(scan, bags, tmp_path):
    exif, armed = Image.Exif(), bags["alarm"][0]
    exif[274], exif[315] = 6, "the photographer"
    turned = Image.open(armed.source).transpose(Image.Transpose.ROTATE_90)
    thumbnail = encoded(turned.resize((40, 40)), "JPEG")
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "x.jpg").write_bytes(encoded(turned, "JPEG", quality=98, exif=exif, comment=thumbnail))
    (tmp_path / "a" / "broken.jpg").write_bytes(b"x")
    out = {name: tmp_path / name for name in ("redact", "annotate", "explain")}
    results = scan(tmp_path / "a", tmp_path / "b", *(f"--{name}={path}" for name, path in out.items())).results
    assert sorted(path.name for path in out["redact"].iterdir()) == ["x-2.jpg", "x.jpg"]
    content = (out["redact"] / "x.jpg").read_bytes()
    assert (content.count(b"\xff\xd8"), b"Exif" in content, b"photographer" in content) == (1, False, False)
    assert all(inside(Image.open(io.BytesIO(content)), detection.box_xyxy).max() < 40 for detection in armed.detections)
    assert np.asarray(Image.open(io.BytesIO(content))).mean() > 60
    assert np.abs(np.asarray(Image.open(out["annotate"] / "x.jpg"), int) - Image.open(armed.source)).max() > 100
    assert len(list(out["explain"].iterdir())) == sum(len(result["detections"]) for result in results)
    assert scan(tmp_path / "a", "--redact", tmp_path / "a" / "safe").status == 2


@pytest.mark.parametrize(("name", "codec", "rotation"), [("belt.mp4", "h264", 90), ("belt.avi", "mpeg4", 0)])
def test_a_video_gives_events_and_a_redacted_copy(scan, bags, tmp_path, name, codec, rotation):
    clear, armed = bags["clear"][0], bags["alarm"][0]
    scenes = [(clear, 5), (armed, 6), (clear, 3), (armed, 2), (clear, 20), (armed, 4)]
    path = video(tmp_path / name, scenes, codec, rotation)
    (result,) = scan(path, "--redact", tmp_path / "safe", "--review", tmp_path / "review").results
    assert (result["decision"], result["frames"]) == ("alarm", 40)
    assert [(event["start"], event["end"]) for event in result["events"]] == [(0.5, 1.6), (3.6, 4.0)]
    assert result["detections"][0]["box_xyxy"] == pytest.approx(armed.detections[0].box_xyxy, abs=4)
    assert len(list((tmp_path / "review" / "images" / "default").iterdir())) == 2

    (copy,) = (tmp_path / "safe").iterdir()
    with av.open(copy) as file:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]
    assert [time for time, _ in frames] == pytest.approx(np.arange(40) / 10)
    covered = [inside(pixels, armed.detections[0].box_xyxy).mean() < 10 for _, pixels in frames]
    assert (covered[:5], covered[5:16], covered[25:36]) == ([False] * 5, [True] * 11, [False] * 11)
    assert b"gate 7" not in copy.read_bytes()


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.avi"])
def test_a_video_that_is_cut_short_or_is_none_is_never_clear(scan, bags, tmp_path, name):
    whole = video(tmp_path / name, [(bags["clear"][0], 30)], "mpeg4" if name.endswith("avi") else "h264")
    (cut := tmp_path / f"half-{name}").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    (playlist := tmp_path / "list.mp4").write_text(f"ffconcat version 1.0\nfile {name}\n")
    (empty := tmp_path / "empty.mp4").touch()
    results = scan(whole, cut, playlist, empty, tmp_path / "gone.mp4").results
    assert [result["decision"] for result in results] == ["clear", "error", "error", "error", "error"]


@pytest.mark.parametrize("name", ["hole.mkv", "hole.ts"])
def test_a_video_with_a_hole_is_an_error_with_the_events_before_it(scan, bags, tmp_path, name):
    content = bytearray(video(tmp_path / name, [(bags["alarm"][0], 3), (bags["clear"][0], 40)]).read_bytes())
    content[len(content) // 4 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 4)
    (tmp_path / name).write_bytes(content)
    (result,) = scan(tmp_path / name).results
    assert (result["decision"], [event["end"] for event in result["events"]]) == ("error", [0.3])


def test_content_tells_an_image_from_a_video_whatever_they_are_called(scan, bags, tmp_path):
    armed, clear = bags["alarm"][0], bags["clear"][0]
    (folder := tmp_path / "in").mkdir()
    for name in ("video", "video.jpg"):
        shutil.copyfile(video(tmp_path / "belt.mp4", [(clear, 2), (armed, 1)]), folder / name)
    for name in (".hidden.jpg", "image", "image.mp4", "image.txt"):
        shutil.copyfile(armed.source, folder / name)
    results = scan(folder, "--review", tmp_path / "review").results
    assert [(result["decision"], result.get("frames")) for result in results] == [("alarm", None)] * 4 + [
        ("alarm", 3)
    ] * 2
    assert len(list_files(tmp_path / "review" / "images")) == 6


def test_a_black_image_is_referred_in_a_video_in_copies_and_in_drift(scan, cli, bundle, bags, tmp_path):
    (folder := tmp_path / "in").mkdir()
    Image.new("RGB", (160, 160)).save(black := folder / "black.png")
    video(folder / "film.mp4", [(bags["clear"][0], 2), (Result(black, "review", []), 3)])
    image, film = scan(folder, "--annotate", tmp_path / "marked", "--coco", tmp_path / "found.json").results
    assert all(result["decision"] != "clear" and "blank" in result["reasons"] for result in (image, film))
    assert (film["events"][-1]["end"], "blank" in film["events"][-1]["reasons"]) == (0.5, True)
    assert Image.open(tmp_path / "marked" / "black.png").getpixel((0, 0)) == REFERRED
    coco = COCO(tmp_path / "found.json")
    assert all(coco.imgToAnns[image_id] for image_id in coco.imgs)
    assert "1 blank" in cli("drift", bundle, folder).out


def test_a_clear_video_has_its_best_score(scan, bags, tmp_path):
    (result,) = scan(video(tmp_path / "belt.mp4", [(bags["clear"][0], 2)]), "--csv", tmp_path / "t.csv").results
    (row,) = csv.DictReader(io.StringIO((tmp_path / "t.csv").read_text("utf-8-sig")))
    assert (result["decision"], result["reasons"]) == ("clear", [])
    assert 0 < result["score"] == float(row["best_score"])


def test_huge_pictures_in_small_files_are_decoded_one_at_a_time(scan, detector, tmp_path, monkeypatch):
    for number in range(8):
        Image.new("RGB", (600, 600), "white").save(tmp_path / f"{number}.png")
    monkeypatch.setattr(detector.runner, "worker_threads", 4)
    monkeypatch.setattr("threatscope.serving.scanning.scanner.LEAST_MEMORY_BYTES", 600 * 600 * 3)
    monkeypatch.setattr("threatscope.serving.scanning.scanner.MEMORY_BYTES_PER_THREAD", 0)
    decoding, at_once = [], []

    def scan_named(images, **_):
        decoding.append(images)
        time.sleep(0.02)
        at_once.append(len(decoding))
        decoding.pop()
        return [Result(name, "clear", []) for name, _ in images]

    monkeypatch.setattr(detector, "scan_named", scan_named)
    assert (len(scan(tmp_path).results), max(at_once)) == (8, 1)


def test_drift_reports_what_it_cannot_read_however_old(cli, scan, bundle, bags, tmp_path, monkeypatch):
    monkeypatch.setattr("threatscope.serving.scanning.drift.WINDOW", 2)
    for name in ("a", "b.jpg", ".c.jpg"):
        shutil.copyfile(bags["clear"][0].source, tmp_path / name)
    (tmp_path / "loop").symlink_to("loop")
    video(tmp_path / "belt.mp4", [(bags["clear"][0], 1)])
    done = cli("drift", bundle, tmp_path, "--json")
    report = json.loads(done.out)
    assert (done.status, report["unreadable"]) == (1, [str(tmp_path / "loop")])
    assert report["sources"][str(tmp_path)]["images"] == 2
    assert "passed over videos (1)" in done.err


def test_odd_names_are_scanned_and_no_other_file_is_overwritten(scan, bags, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("caf\udce9.jpg", "x" * 251 + ".bmp"):
        shutil.copyfile(bags["alarm"][0].source, tmp_path / "in" / name)
    for _ in range(2):
        done = scan(tmp_path / "in", "--redact", tmp_path / "out", "--coco", tmp_path / "found.json")
        assert [result["decision"] for result in done.results] == ["alarm", "alarm"]
    (tmp_path / "truth.json").write_text("{}")
    assert scan(tmp_path / "in", "--coco", tmp_path / "truth.json").status == 2
    assert scan(tmp_path / "in", "--redact", tmp_path / "out", "--review", tmp_path / "out" / "review").status == 2


def test_a_prefix_or_one_object_is_scanned_where_it_lies(scan, bags, tmp_path, s3_server):
    client = boto3.client("s3")
    client.create_bucket(Bucket="lanes")
    client.upload_file(bags["alarm"][0].source, "lanes", "one/../../a.jpg")
    client.upload_file(video(tmp_path / "v.mp4", [(bags["clear"][0], 3)]), "lanes", "one/v.mp4")
    client.upload_file(bags["clear"][0].source, "lanes", "one-old/b.jpg")
    results = scan("s3://lanes/one", "s3://lanes/one-old/b.jpg", "--annotate", tmp_path / "deep" / "out").results
    assert [result["decision"] for result in results] == ["alarm", "clear", "clear"]
    assert sorted(path.name for path in (tmp_path / "deep").rglob("*.*")) == ["a.jpg", "b.jpg", "v.mp4"]
    assert scan("s3://lanes/none").status == 2

    for key in ("two/.hidden/bag", "two/bag.json", "two/slash/"):
        client.upload_file(bags["alarm"][0].source, "lanes", key)
    for key, body in (("empty", b""), ("folder/", b""), ("notes.txt", b"x"), ("text.png", b"x")):
        client.put_object(Bucket="lanes", Key=f"two/{key}", Body=body)
    done = scan("s3://no-such-bucket/lane", "s3://lanes/two")
    assert [result["decision"] for result in done.results] == ["error", "alarm", "alarm", "alarm", "error"]
    assert "(2): 'empty', 'notes.txt'." in done.err


def test_a_review_set_holds_the_most_uncertain_and_comes_back_through_add(
    scan, bags, bundle, cli, tmp_path, monkeypatch
):
    scan(*(result.source for result in bags["all"]), "--review", tmp_path / "review", "--review-size", 12)
    threshold = Detector.load(bundle).bundle.operating_points["alarm"].thresholds["gun"]
    odds = {result.source: result.score / (1 - result.score) for result in bags["all"]}
    nearest = sorted(odds, key=lambda source: abs(np.log(odds[source] * (1 - threshold) / threshold)))[:12]
    coco = COCO(tmp_path / "review" / "annotations" / "instances_default.json")
    assert [remove_tag(image["file_name"]) for image in coco.imgs.values()] == [
        source.rpartition("/")[2] for source in nearest
    ]
    assert "Model-labelled" in coco.dataset["info"]["description"]

    # As CVAT exports it: without `info`, and with one box moved.
    labels = {key: coco.dataset[key] for key in ("images", "categories", "annotations")}
    labels["annotations"][0] |= {"bbox": [5, 5, 30, 30], "segmentation": []}
    (tmp_path / "review" / "annotations" / "instances_default.json").write_text(json.dumps(labels))
    with zipfile.ZipFile(tmp_path / "corrected.zip", "w") as archive:
        for path in (tmp_path / "review").rglob("*.*"):
            archive.write(path, path.relative_to(tmp_path / "review"))
    monkeypatch.chdir((project := copy_template(tmp_path / "project")).root)
    assert "A model chose or labelled 12" in cli("add", "lane", tmp_path / "corrected.zip").out
    run_stages(project, "lane", "ingest")
    added = Dataset.load(project.derived("lane", "ingest"))
    assert (len(added.in_use().images), len(added.boxes)) == (12, len(coco.anns))
    assert sorted(added.images["model_role"]) == ["chosen"] + ["labelled"] * 11

    assert cli("add", "lane", tmp_path / "corrected.zip", "--labels", "confirmed").status == 0
    run_stages(project, "lane", "ingest")
    assert set(Dataset.load(project.derived("lane", "ingest")).images["model_role"]) == {"chosen"}
