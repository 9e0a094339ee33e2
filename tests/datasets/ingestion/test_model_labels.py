"""A model's labels, and the images that it chose, stay out of validation and test data."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps

from threatscope.config.datasets import Split
from threatscope.datasets.convert import convert
from threatscope.datasets.splitting.ledger import LEDGER
from threatscope.datasets.splitting.split import split
from threatscope.datasets.summary import describe_dataset
from threatscope.io.review_tags import add_tag, has_tag, matches_tag, remove_tag

from builders import HEIGHT, WIDTH, boxes_of, column, encoded, picture, read, rules, voc, write

GUN, MOVED = ("gun", 10, 10, 40, 40), ("gun", 10, 10, 45, 40)


def review(name, seed, *boxes):
    """The name that a review set gives the picture of this `seed`, in which the model found `boxes`."""
    sha256 = hashlib.sha256(encoded(picture(seed), "PNG" if name.endswith(".png") else "JPEG")).hexdigest()
    return add_tag(name, [(label, xyxy) for label, *xyxy in boxes], (WIDTH, HEIGHT), sha256)


def labelled(name, seed, *boxes):
    return {name: seed, name.rpartition(".")[0] + ".xml": voc(*boxes)}


def ordinary(count=12):
    return {name: content for seed in range(count) for name, content in labelled(f"{seed}.jpg", seed, GUN).items()}


def coco(images, info=None, **more):
    """`images` maps each file's name to its boxes."""
    return {
        "info": {"description": info or ""},
        "categories": [{"id": 1, "name": "gun"}, {"id": 2, "name": "knife"}],
        "images": [{"id": number, "file_name": name} for number, name in enumerate(images)],
        "annotations": [
            {"image_id": number, "category_id": 1 + (label == "knife"), "bbox": [x1, y1, x2 - x1, y2 - y1], **more}
            for number, boxes in enumerate(images.values())
            for label, x1, y1, x2, y2 in boxes
        ],
    }


def roles(dataset):
    return {remove_tag(name): role for name, role in column(dataset.in_use(), "model_role").items()}


corner = st.integers(0, 20_000)
boxes = st.lists(st.tuples(st.sampled_from(["gun", "épée"]), st.tuples(corner, corner, corner, corner)), max_size=5)


@given(boxes, st.floats(-0.4, 0.4))
def test_a_tag_survives_rounding_and_order_but_not_a_correction(labels, noise):
    name = add_tag("lane 3/bag.v2.png", labels, (9, 9), "ab" * 32)
    assert (has_tag(name), remove_tag(name), add_tag(name, labels, (9, 9), "ab" * 32)) == (
        True,
        "lane 3/bag.v2.png",
        name,
    )
    assert matches_tag(name, [(label.upper(), [value + noise for value in xyxy]) for label, xyxy in labels[::-1]])
    assert not matches_tag(name, [*labels, ("gun", (-5, 0, 9, 9))])


@pytest.mark.parametrize("info", [None, "Model-labelled by gema/1."], ids=["through CVAT", "edited in place"])
def test_only_the_labels_that_nobody_changed_are_model_labelled(tmp_path, info):
    images = {
        review("same.png", 0, GUN): [GUN],
        review("still-clean.png", 1): [],
        review("moved.png", 2, GUN): [MOVED],
        review("other-class.png", 3, GUN): [("knife", *GUN[1:])],
        review("deleted.png", 4, GUN): [],
        review("found.png", 5): [GUN],
    }
    files = {name: seed for seed, name in enumerate(images)} | {"labels.json": coco(images, info)}
    dataset = read(tmp_path, files)
    assert [name for name, role in roles(dataset).items() if role != "chosen"] == ["same.png", "still-clean.png"]
    assert describe_dataset(dataset).startswith("6 images (2 model-labelled)")
    assert set(roles(read(tmp_path, labels="confirmed")).values()) == {"chosen"}
    assert roles(read(tmp_path, rename={"*": "threat"}))["same.png"] == "labelled"


@pytest.mark.parametrize(
    ("change", "box"),
    [
        (lambda image: image.resize((2 * WIDTH, 2 * HEIGHT)), ("gun", 20, 20, 80, 80)),
        (ImageOps.mirror, ("gun", WIDTH - 40, 10, WIDTH - 10, 40)),
    ],
    ids=["resized", "mirrored"],
)
def test_boxes_that_moved_with_their_image_are_no_correction(tmp_path, change, box):
    name = review("a.png", 1, GUN).replace(".png", "_png.rf.01ab.png")
    dataset = read(tmp_path / "in", {name: encoded(change(picture(1))), "labels.json": coco({name: [box]})})
    assert list(roles(dataset).values()) == ["labelled"]
    assert "--labels confirmed" in dataset.list_findings("warning")[0].message
    for labels, role in ((None, "labelled"), ("confirmed", "chosen")):
        convert(read(tmp_path / "in", labels=labels), tmp_path / "in", tmp_path / role, "coco")
        assert list(roles(read(tmp_path / role)).values()) == [role]


@pytest.mark.parametrize(("scale", "is_noted"), [(1, False), (2, True)])
def test_score_knows_a_resized_review_set_without_its_images(tmp_path, cli, scale, is_noted):
    images = {review("a.png", 1, GUN): [MOVED]}
    truth = coco(images)
    truth["images"][0] |= {"width": scale * WIDTH, "height": scale * HEIGHT}
    write(tmp_path, {"truth.json": truth, "scan.json": coco(images, score=0.9)})
    notes = json.loads(cli("score", tmp_path / "truth.json", tmp_path / "scan.json", "--json").out)["notes"]
    assert any("are a model's" in note for note in notes) == is_noted


@pytest.mark.parametrize(("kept", "rule"), [([], "threat-removed"), ([MOVED], "superseded")])
def test_a_review_set_that_drops_a_persons_threat_is_reported(tmp_path, kept, rule):
    before, ledger = split(read(tmp_path, ordinary()), Split(), LEDGER.to_frame())
    name = before.in_split("train").images["name"][0]
    seed = int(name.removesuffix(".jpg"))
    files = labelled("added-002/" + review(name, seed, ("gun", 50, 50, 70, 70)), seed, *kept)
    after, _ = split(read(tmp_path, files), Split(), ledger)
    assert [finding.rule for finding in after.list_findings() if finding.image == name] == [rule]
    assert column(after, "set_aside")[name] == "superseded"


@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_the_mark_survives_convert_even_if_a_class_is_renamed(tmp_path, to):
    files = labelled(review("a.png", 1, GUN), 1, GUN) | labelled(review("b.png", 2, GUN), 2, MOVED)
    convert(read(tmp_path / "in", files, rename={"gun": "firearm"}), tmp_path / "in", tmp_path / "out", to)
    assert roles(read(tmp_path / "out")) == {"images/a.png": "labelled", "images/b.png": "chosen"}


def test_tables_and_patterns_see_a_name_without_its_tag(tmp_path):
    files = labelled(review("bag_7.png", 1, GUN), 1, GUN) | {"side.csv": "image,person\nbag_7.png,ann\n"}
    dataset = read(tmp_path, files, table="side.csv", group="person", pattern=r"(?P<bag>\d+)\.png$", unit="bag")
    assert dataset.images.select("group", "unit").rows() == [("ann", "7")]


@pytest.mark.parametrize(
    ("labels", "settings", "role"),
    [
        ({"info": "Model-labelled by gema/1."}, {}, "labelled"),
        ({"score": 0.8}, {}, "labelled"),
        ({"attributes": {"score": 0.8}}, {}, "labelled"),
        ({"score": 0.8}, {"labels": "confirmed"}, "chosen"),
        ({}, {"labels": "model"}, "labelled"),
        ({"score": 1}, {}, None),
    ],
)
def test_a_file_of_predictions_is_known_as_one(tmp_path, labels, settings, role):
    files = {"a.png": 1, "b.png": 2, "scan.json": coco({"a.png": [GUN], "b.png": []}, **labels)}
    assert roles(read(tmp_path, files, **settings)) == {"a.png": role, "b.png": role}


def test_yolo_rows_with_scores_are_a_models(tmp_path):
    files = {"a.png": 1, "a.txt": "0 0.5 0.5 0.2 0.2 0.87\n", "b.png": 2, "b.txt": "", "classes.txt": "gun\n"}
    assert roles(read(tmp_path, files)) == {"a.png": "labelled", "b.png": "labelled"}


def test_an_image_keeps_its_role_when_it_comes_again_without_any_sign(tmp_path):
    files = {"a.png": 1, "b.png": 2, "scan.json": coco({"a.png": [GUN], "b.png": [GUN]}, score=0.8)}
    files |= labelled("added-002/a.png", 1, GUN) | labelled("added-002/b.png", 2, MOVED)
    assert roles(read(tmp_path, files)) == {"added-002/a.png": "labelled", "added-002/b.png": "chosen"}


@pytest.mark.parametrize("folder", ["", "train/", "test/"])
def test_they_go_to_training_whatever_split_they_came_in(tmp_path, folder):
    files = ordinary()
    for seed in range(100, 140):
        files |= labelled(f"added-002/{folder}" + review(f"{seed}.png", seed, GUN), seed, GUN if seed % 2 else MOVED)
    dataset = read(tmp_path, files)

    def splits(role, **settings):
        images = split(dataset, Split(**settings), LEDGER.to_frame())[0].images
        return set(images.filter(images["model_role"].eq_missing(role))["split"])

    assert (splits("labelled"), splits("chosen")) == ({"train"}, {"train"})
    assert splits(None) >= {"val", "test"}
    assert splits("labelled", model_chosen="any") == {"train"}
    assert "test" in splits("chosen", model_chosen="any")


def test_test_data_stays_as_it_was_when_a_review_set_has_its_images_or_its_people(tmp_path):
    people = "image,person\n" + "".join(f"{seed}.jpg,p{seed}\n" for seed in range(12))
    settings = {"table": "who.csv", "group": "person", "batches": {"added-002": {"table": "who.csv"}}}
    before, ledger = split(read(tmp_path, ordinary() | {"who.csv": people}, **settings), Split(), LEDGER.to_frame())
    (test, other_test), (train, other_train) = (
        [int(name.removesuffix(".jpg")) for name in before.in_split(part).images["name"][:2]]
        for part in ("test", "train")
    )
    # Each image's name, its picture, its person and its labels.
    later = [
        ("test-unchanged", test, test, ("gun", 50, 50, 70, 70)),
        ("test-corrected", other_test, other_test, MOVED),
        ("test-person", 100, test, MOVED),
        ("train-unchanged", train, train, ("gun", 50, 50, 70, 70)),
        ("train-corrected", other_train, other_train, MOVED),
    ]
    files = {"added-002/who.csv": "image,person\n" + "".join(f"{name}.jpg,p{person}\n" for name, _, person, _ in later)}
    for name, seed, _, box in later:
        files |= labelled("added-002/" + review(f"{name}.jpg", seed, ("gun", 50, 50, 70, 70)), seed, box)
    dataset = read(tmp_path, files, **settings)
    after, ledger = split(dataset, Split(), ledger)

    assert [after.in_split(part).digest() for part in ("val", "test")] == [
        before.in_split(part).digest() for part in ("val", "test")
    ]
    assert "training-only" in rules(after)
    changed = {
        (remove_tag(image), *box)
        for image, *box in {*boxes_of(after.in_split("train"))} ^ {*boxes_of(before.in_split("train"))}
    }
    assert changed == {("added-002/train-corrected.jpg", *MOVED), (f"{other_train}.jpg", *GUN)}
    assert split(dataset, Split(), ledger)[0].images.equals(after.images)


def test_one_that_a_ledger_holds_in_test_is_set_aside_and_never_moved(tmp_path):
    before, ledger = split(read(tmp_path, ordinary()), Split(), LEDGER.to_frame())
    after, _ = split(read(tmp_path, labels="model"), Split(), ledger)
    assert column(after.in_use(), "split") == column(before.in_split("train"), "split")


def test_score_says_when_its_truth_is_a_models_and_passes_over_a_scans_context(tmp_path, cli):
    name = review("a.png", 1, GUN, ("knife", 50, 50, 70, 70))
    truth = coco({name: [GUN, ("knife", 50, 50, 70, 70)], "b.png": []})
    scan = coco({name: [GUN], "b.png": []}, score=0.9) | {
        "info": {"description": "Model-labelled by a.", "context": ["knife"]}
    }
    write(tmp_path, {"truth.json": truth, "scan.json": scan})
    figures = json.loads(cli("score", tmp_path / "truth.json", tmp_path / "scan.json", "--json").out)
    assert (figures["map50"], figures["pd"]) == (1, 1)
    assert any(note.startswith("The labels of 1 images are a model's") for note in figures["notes"])
