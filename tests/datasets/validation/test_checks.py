import json
import re
from dataclasses import replace

import polars as pl
import pytest

from threatscope.config.datasets import Validate
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.validation.checks import validate, validate_derived, validate_quickly

from builders import column, in_memory, read, rules, voc, write

GOOD = {"good.jpg": 1, "good.xml": voc(("gun", 10, 20, 30, 60))}


def validated(dataset, **settings):
    """By Great Expectations, as the pipeline does it. `check`'s quicker way must find the same."""
    result = validate(dataset, Validate.parse(settings, "test"))[0]
    if "expectations" not in settings:
        assert validate_quickly(dataset, Validate.parse(settings, "test")).list_findings() == result.list_findings()
    return result


@pytest.mark.parametrize(
    ("files", "rule", "file"),
    [
        ({"a.jpg": b"not a picture", "a.xml": voc()}, "corrupt-image", "raw/a.jpg"),
        ({"a.jpg": 2, "a.xml": voc(("gnu", 10, 20, 30, 60))}, "unknown-class", "raw/a.xml"),
        ({"a.jpg": 2, "a.xml": voc(("gun", 30, 20, 10, 60))}, "bad-box", "raw/a.xml"),
        ({"a.jpg": 2, "a.xml": voc(("gun", 90, 20, 300, 60))}, "box-outside", "raw/a.xml"),
        ({"a.jpg": 2, "a.xml": "<annotation><object>"}, "bad-label", "raw/a.xml"),
    ],
)
def test_an_error_names_its_file_and_can_be_set_aside_by_rule_or_name(tmp_path, files, rule, file):
    dataset = read(tmp_path, GOOD | files, classes=["gun"])
    assert [(error.rule, error.file) for error in validated(dataset).list_findings("error")] == [(rule, file)]
    for set_aside in ({"rules": [rule]}, {"files": ["a.jp*"]}, {"files": [file]}):
        eased = validated(dataset, set_aside=set_aside)
        assert eased.list_findings("error") == []
        assert eased.in_use().images["name"].to_list() == ["good.jpg"]


def test_every_failing_row_is_reported():
    dataset = in_memory([{"name": "a"}], [("a", "gun", 50, 0, number / 100, 9) for number in range(1500)])
    assert len(validated(dataset).list_findings("error")) == 1500


def test_nan_and_an_empty_table_do_not_pass():
    assert "bad-box" in rules(validated(in_memory([{"name": "a"}], [("a", "gun", float("nan"), 0, 5, 9)])), "error")
    assert rules(validated(in_memory([{"name": "a", "set_aside": "unlabelled"}])), "error") == ["no-labels"]


def test_ordinary_blemishes_are_only_warnings(tmp_path):
    files = {
        "same.jpg": 1,
        "same.xml": GOOD["good.xml"],
        "twin.jpg": 1,
        "twin.xml": voc(),
        "whole.jpg": 2,
        "whole.xml": voc(("gun", 0, 0, 100, 80)),
    }
    dataset = validated(read(tmp_path, GOOD | files, classes=["gun", "blood"]))
    assert [(finding.rule, finding.severity, finding.image) for finding in dataset.list_findings()] == [
        ("whole-image-box", "warning", "whole.jpg"),
        ("empty-class", "warning", None),
        ("copies-disagree", "warning", "twin.jpg"),
    ]


def test_a_class_in_every_image_and_near_namesakes_are_pointed_out():
    images = [{"name": str(number)} for number in range(20)]
    boxes = [(image["name"], "person", 0, 0, 9, 9) for image in images] + [
        ("0", "gun", 0, 0, 9, 9),
        ("1", "gun.", 0, 0, 9, 9),
    ]
    assert rules(validated(in_memory(images, boxes, ("person", "gun", "gun.")))) == ["maybe-context", "similar-classes"]
    assert rules(validated(in_memory(images, boxes[:-1], ("person", "gun"), ["person"]))) == []


def test_users_can_add_expectations(tmp_path):
    dataset = read(tmp_path, GOOD | {"a.jpg": 2, "a.xml": voc(("gun", 1, 1, 4, 60))})
    narrow = {
        "expect": "expect_column_values_to_be_between",
        "table": "boxes",
        "arguments": {"column": "box_width", "min_value": 5},
    }
    many = {
        "expect": "expect_table_row_count_to_be_between",
        "table": "images",
        "arguments": {"min_value": 9},
        "severity": "warning",
    }
    findings = validated(dataset, expectations=[narrow, many]).list_findings()
    assert [(finding.severity, finding.file) for finding in findings] == [("error", "raw/a.xml"), ("warning", "raw")]
    assert column(validated(dataset, expectations=[narrow], set_aside={"rules": [narrow["expect"]]}), "set_aside")[
        "a.jpg"
    ]
    for wrong, said in (
        ({"expect": "expect_luck"}, "has no expect_luck"),
        ({"arguments": {"colum": "x"}}, "arguments"),
        ({"arguments": {"column": "wide", "min_value": 1}}, "Its columns are"),
    ):
        with pytest.raises(ThreatscopeError, match=said):
            validated(dataset, expectations=[narrow | wrong])


def test_the_suite_on_derived_data_can_fail():
    images = [
        {"name": name, "split": split, "uses": 1, "group": name}
        for name, split in zip("abcd", ["train", "train", "val", "test"], strict=True)
    ]
    sound = in_memory(images, [(name, "gun", 0, 0, 9, 9) for name in "acd"])
    assert validate_derived(sound, threat_share=0.5)[0].list_findings() == []
    assert rules(validate_derived(sound, threat_share=0.25)[0], "error") == ["class-ratio"]
    assert rules(
        validate_derived(replace(sound, images=sound.images.with_columns(group=pl.lit("one"))))[0], "error"
    ) == ["leak"]
    no_val = validate_derived(sound.where(pl.col("split") != "val"))[0]
    assert (rules(no_val, "error"), rules(no_val, "warning")) == (["empty-split"], ["class-missing"])


def test_check_reports_leaks_keeps_names_as_text_and_writes_nothing_to_the_data(tmp_path, cli):
    name = "<img src=x onerror=alert(1)>"
    label = voc(("&lt;script&gt;gun", 10, 20, 30, 60))
    raw = write(
        tmp_path / "raw", {f"train/{name}.jpg": 1, f"train/{name}.xml": label, "test/b.png": 1, "test/b.xml": label}
    )
    before = {path: path.stat().st_mtime_ns for path in raw.rglob("*")}
    done = cli("check", raw, "--json", "--report", tmp_path / "report.html")
    result = json.loads(done.out)
    assert (done.status, result["images"], result["boxes"], result["classes"]) == (0, 2, 2, {"<script>gun": 2})
    assert [(finding["rule"], finding["file"]) for finding in result["findings"]] == [
        ("leak", f"{raw}/train/{name}.jpg")
    ]
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;gun" in page
    assert "<script" not in page
    assert "<img src=x" not in page
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert before == {path: path.stat().st_mtime_ns for path in raw.rglob("*")}


def test_exit_statuses(tmp_path, cli):
    assert cli("check", write(tmp_path / "bad", GOOD | {"good.jpg": b"x"})).status == 1
    assert cli("check", tmp_path / "nowhere").status == 2
    assert cli("check", tmp_path / "bad", "--format", "pascal").status == 2
