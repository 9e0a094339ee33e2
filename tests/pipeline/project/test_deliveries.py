"""Whose labels hold when an image comes more than once."""

import pytest

from threatscope.config.params import load_params
from threatscope.datasets.ingestion.ingest import ingest
from threatscope.pipeline.project.create import copy_template

from builders import boxes_of, column, encoded, picture, read, rules, voc, write

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
GUN = ("gun", 9, 9, 30, 30)
CLEAN_INBOX = {"unlabelled": "clean", "batches": {"added-002": {"unlabelled": "clean"}}}


def table(*images):
    return HEADER + "".join(f"{image},gun,9,9,30,30\n" for image in images)


@pytest.fixture
def add(tmp_path, monkeypatch, cli):
    """Puts files into a folder and adds it. Gives the dataset as `ingest` then reads it."""
    monkeypatch.chdir((project := copy_template(tmp_path / "project")).root)

    def run(files, *options, folder="inbox"):
        done = cli("add", "lane", write(tmp_path / folder, files), *options)
        assert done.status == 0, done.err
        return ingest(project.raw("lane"), load_params(project.params).datasets["lane"].ingest, "raw")

    return run


def armed(dataset):
    """The file names of the images in use, and whether each shows a threat."""
    images = dataset.in_use().images.select("name", dataset.has_threat().alias("armed")).rows()
    return sorted((name.rpartition("/")[2], has_threat) for name, has_threat in images)


def test_an_inbox_whose_table_holds_only_todays_rows_keeps_yesterdays_guns(add):
    for day in (1, 2, 3):
        files = {f"gun{day}.jpg": day, f"clean{day}.jpg": 10 + day, "boxes.csv": table(f"gun{day}.jpg")}
        dataset = add(files, "--unlabelled", "clean")
    assert armed(dataset) == [(f"{kind}{day}.jpg", kind == "gun") for kind in ("clean", "gun") for day in (1, 2, 3)]


def test_a_grown_inbox_does_not_inherit_that_unlabelled_images_are_clean(add):
    add({"a.jpg": 1, "boxes.csv": table("a.jpg")}, "--unlabelled", "clean")
    assert column(add({"b.jpg": 2}), "set_aside") == {"a.jpg": None, "b.jpg": "unlabelled"}


def test_a_threat_that_newer_labels_remove_is_reported_and_its_old_labels_are_kept(add):
    add({"a.jpg": 1, "a.xml": voc(GUN), "b.jpg": 2, "b.xml": voc(GUN)})
    dataset = add({"a.xml": voc()})
    assert armed(dataset) == [("a.jpg", False), ("b.jpg", True)]
    assert [(finding.rule, finding.image) for finding in dataset.list_findings("warning")] == [
        ("threat-removed", "a.jpg")
    ]
    assert ("a.jpg", *GUN) in boxes_of(dataset)


@pytest.mark.parametrize(
    "later",
    [
        {"a.xml": voc(("gun", 9, 9, 30, "thirty"))},
        {"who.csv": "image,scanner\nb.jpg,B\n", "b.jpg": 2, "b.xml": voc(GUN)},
    ],
    ids=["a label that went bad", "a side table with only today's rows"],
)
def test_an_inbox_that_says_less_does_not_take_the_earlier_ones_place(add, later):
    options = ["--table", "who.csv", "--slice", "scanner"]
    add({"a.jpg": 1, "a.xml": voc(GUN), "who.csv": "image,scanner\na.jpg,A\n"}, *options)
    dataset = add(later, *options)
    assert ("a.jpg", *GUN) in boxes_of(dataset)
    assert column(dataset, "slice:scanner")["a.jpg"] == "a"


def deliveries(dataset):
    return sorted({name.rpartition("/")[0] for name in dataset.images["name"]})


def test_a_context_box_does_not_make_up_for_a_lost_threat(add):
    bag = ("bag", 1, 1, 70, 70)
    add({"a.jpg": 1, "a.xml": voc(GUN, bag), "b.jpg": 2, "b.xml": voc(GUN)}, "--context", "bag")
    dataset = add({"b.xml": voc(bag), "c.jpg": 3, "c.xml": voc(GUN)})
    assert [(finding.rule, finding.image) for finding in dataset.list_findings("warning")] == [
        ("threat-removed", "b.jpg")
    ]
    assert ("b.jpg", *GUN) in boxes_of(dataset)


@pytest.mark.parametrize(("right", "wrong"), [([GUN], []), ([], [GUN])], ids=["a threat", "clean"])
def test_labels_that_are_changed_back_hold_again(add, right, wrong):
    add({"a.jpg": 1, "a.xml": voc(GUN)}, folder="first")
    add({"b.jpg": 2, "b.xml": voc(*right), "c.jpg": 3}, "--unlabelled", "clean")
    add({"d.jpg": 4, "d.xml": voc(GUN)}, folder="other")
    add({"b.jpg": 2, "b.xml": voc(*wrong), "c.jpg": 3, "e.jpg": 5, "e.xml": voc(GUN)}, folder="copy of the inbox")
    dataset = add({})
    assert {("b.jpg", bool(right)), ("c.jpg", False)} <= set(armed(dataset))
    assert add({}).images.equals(dataset.images)


def test_so_do_those_of_the_first_delivery(add):
    for boxes in ([GUN], [], [GUN]):
        dataset = add({"a.jpg": 1, "a.xml": voc(GUN), "b.jpg": 2, "b.xml": voc(*boxes)})
    assert armed(dataset) == [("a.jpg", True), ("b.jpg", True)]


@pytest.mark.parametrize("at_first", [[], [GUN]], ids=["corrected", "repeated"])
def test_a_threat_in_a_grown_folder_is_not_overruled_by_a_delivery_in_between(add, at_first):
    add({"a.jpg": 1, "a.xml": voc(GUN)}, folder="first")
    add({"b.jpg": 2, "b.xml": voc(*at_first)})
    add({"renamed.jpg": 2, "renamed.xml": voc()}, folder="other")
    dataset = add({"b.xml": voc(GUN), "c.jpg": 3, "c.xml": voc(GUN)})
    assert armed(dataset) == [("a.jpg", True), ("b.jpg", True), ("c.jpg", True)]


def test_a_nightly_inbox_neither_undoes_a_correction_nor_is_stored_again_for_it(add):
    add({"a.jpg": 1, "a.xml": voc(GUN)}, folder="first")
    add({"b.jpg": 2, "b.xml": voc(), "c.jpg": 3, "c.xml": voc(GUN)})
    add({"b.jpg": 2, "b.xml": voc(GUN)}, folder="correction")
    for files in ({"d.jpg": 4, "d.xml": voc(GUN)}, {}):
        dataset = add(files)
        assert deliveries(dataset) == ["", "added-002", "added-003"]
        assert armed(dataset) == [(f"{name}.jpg", True) for name in "abcd"]


def test_an_image_that_comes_after_its_labels_is_not_taken_as_clean(add):
    add({"a.jpg": 1, "boxes.csv": table("a.jpg", "late.jpg")})
    dataset = add({"late.jpg": 2, "boxes.csv": table("a.jpg")}, "--unlabelled", "clean")
    assert armed(dataset) == [("a.jpg", True)]
    assert column(dataset, "set_aside")["added-002/late.jpg"] == "labelled-elsewhere"


def test_nor_is_one_whose_own_label_file_came_in_another_delivery(tmp_path):
    files = {"a.jpg": 1, "a.xml": voc(GUN), "late.xml": voc(GUN), "added-002/late.jpg": 2}
    assert armed(read(tmp_path, files, batches=CLEAN_INBOX["batches"])) == [("a.jpg", True)]


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg": 1, "a.xml": voc(GUN), "again.jpg": 1},
        {"a.jpg": 1, "a.xml": voc(GUN), "added-002/a.png": encoded(picture(1))},
        {"a.jpg": 1, "a.xml": voc(("gun", 9, 9, 9, 30)), "added-002/a.jpg": 1},
        {"a.jpg": 1, "added-002/a.jpg": 1, "added-002/a.xml": voc(GUN)},
    ],
    ids=["under another name", "saved again", "whose label is unusable", "labelled later"],
)
def test_an_image_in_which_somebody_saw_a_threat_is_never_assumed_clean(tmp_path, files):
    dataset = read(tmp_path, files, **CLEAN_INBOX)
    assert all(has_threat for _, has_threat in armed(dataset))
    assert "superseded" in rules(dataset)


def test_an_image_with_labels_in_another_delivery_is_not_reported_as_unlabelled(tmp_path):
    dataset = read(tmp_path, {"a.jpg": 1, "a.xml": voc(GUN), "added-002/a.jpg": 1, "added-002/b.jpg": 2})
    assert [finding.image for finding in dataset.list_findings("warning")] == ["added-002/b.jpg"]
