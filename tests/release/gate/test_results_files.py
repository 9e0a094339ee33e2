"""`threatscope gate`, on files as a vendor would send them."""

import json
from pathlib import Path

import pytest

from builders import write

THRESHOLDS = "--alarm", 0.5, "--review", 0.3
BOX = [10, 10, 50, 50]


def results(score_of, false_alarms=0):
    """Images 1 to 200 hold a gun and a person, and 201 to 300 only a person."""
    on_guns = [(image, score_of(image)) for image in range(1, 201)]
    on_clean = [(image, 0.9) for image in range(201, 201 + false_alarms)]
    return [{"image_id": image, "category_id": 1, "bbox": BOX, "score": score} for image, score in on_guns + on_clean]


@pytest.fixture
def files(tmp_path, monkeypatch):
    images = [
        {"id": image, "file_name": f"{image}.png", "width": 100, "height": 100, "Scanner": "AB"[image % 4 == 0]}
        for image in range(1, 301)
    ]
    guns = [{"id": image, "image_id": image, "category_id": 1, "bbox": BOX} for image in range(1, 201)]
    people = [{"id": 1000 + image, "image_id": image, "category_id": 2, "bbox": BOX} for image in range(1, 301)]
    categories = [{"id": 1, "name": "gun"}, {"id": 2, "name": "person"}]
    monkeypatch.chdir(tmp_path)
    return write(
        tmp_path,
        {
            "truth.json": {"images": images, "annotations": guns, "categories": categories[:1]},
            "people.json": {"images": images, "annotations": guns + people, "categories": categories},
            "good.json": results(lambda _: 0.9),
            "timid.json": results(lambda _: 0.4),
            "worse.json": results(lambda image: 0.9 if image > 40 else 0.1),
            "blind on B.json": results(lambda image: 0.9 if image % 4 else 0.1),
            "noisy.json": results(lambda _: 0.9, false_alarms=15),
            "empty.json": [],
        },
    )


def gate(cli, candidate, *options, truth="truth.json"):
    done = cli("gate", truth, candidate, *THRESHOLDS, "--json", *options)
    assert done.out, done.err
    judgement = json.loads(done.out)
    assert done.status == (0 if judgement["verdict"] == "pass" else 1)
    return {check["name"] for check in judgement["checks"] if check["result"] in ("fail", "inconclusive")}


def test_with_and_without_champions(files, cli):
    assert gate(cli, "good.json", "--champion", "good.json") == gate(cli, "worse.json") == set()
    assert "Pd against the champion" in gate(cli, "worse.json", "--champion", "good.json")
    blocking = gate(cli, "worse.json", "--champion", "worse.json", "--earlier", "good.json")
    assert "Pd against the earlier champion good.json" in blocking
    assert "floor on Pd" in gate(cli, "empty.json")


def test_the_champion_has_thresholds_of_its_own(files, cli):
    assert "Pd against the champion" not in gate(cli, "worse.json", "--champion", "timid.json")
    assert "Pd against the champion" in gate(cli, "worse.json", "--champion", "timid.json", "--champion-alarm", 0.35)


def test_a_champion_on_another_scale_is_not_sold_short_by_the_candidates_thresholds(files, cli):
    check = "comparison with timid.json at its best thresholds"
    assert gate(cli, "worse.json", "--champion", "worse.json") == set(), "though both could catch more at 0.1"
    assert gate(cli, "good.json", "--champion", "timid.json") == set()
    write(files, {"worse.json": results(lambda image: 0.9 if image > 40 else 0.3)})
    write(files, {"timid.json": results(lambda _: 0.4, false_alarms=1)})
    assert gate(cli, "worse.json", "--champion", "timid.json") == {check}
    assert gate(cli, "worse.json", "--champion", "worse.json", "--earlier", "timid.json") == {check}
    assert gate(cli, "worse.json", "--champion", "timid.json", "--champion-alarm", 0.5) == set()
    said = " ".join(cli("gate", "truth.json", "worse.json", *THRESHOLDS, "--champion", "timid.json").out.split())
    wanted = [
        "from 100.0% to 80.0%",
        "--champion-alarm",
        "candidate worse.json was scored with alarm at 0.5 and review at 0.3",
        "champion timid.json was scored with alarm at 0.5 and review at 0.3",
    ]
    assert [words for words in wanted if words not in said] == []


def test_raising_the_threshold_step_by_step_loses_no_more_than_one_margin(files, cli):
    write(files, {"a.json": results(lambda image: 0.35 if image <= 3 else 0.45 if image <= 6 else 0.9)})
    chain = "--champion", "a.json", "--champion-alarm", 0.4
    assert gate(cli, "a.json", *chain) == set()
    blocking = gate(cli, "a.json", *chain, "--earlier", "a.json", "--earlier-alarm", 0.3)
    assert "Pd against the earlier champion a.json" in blocking


def test_one_file_can_be_several_earlier_champions(files, cli):
    earlier = "--earlier", "timid.json", "--earlier-alarm", 0.35, "--earlier", "timid.json", "--earlier-alarm", 0.5
    blocking = gate(cli, "worse.json", "--champion", "worse.json", *earlier)
    assert "Pd against the earlier champion timid.json" in blocking


def test_labels_that_a_model_made_cannot_judge_one(files, cli):
    truth = json.loads((files / "truth.json").read_text())
    write(files, {"truth.json": truth | {"info": {"description": "Model-labelled by a scan"}}})
    done = cli("gate", "truth.json", "good.json", *THRESHOLDS)
    assert (done.status, done.out, "labels are a model's" in done.err) == (1, "", True)


def test_slices_come_from_the_keys_of_the_images(files, cli):
    assert gate(cli, "blind on B.json") == set()
    assert "floor on Pd for slice scanner=b" in gate(cli, "blind on B.json", "--slice", "Scanner")


def test_criteria_from_a_file_of_their_own(files, cli):
    write(files, {"criteria.yaml": "gate: {floors: {pd: 0.9}}\npackage: {alarm: {pfa: 0.15}}"})
    assert gate(cli, "noisy.json") == {"false-alarm budget"}
    assert gate(cli, "noisy.json", "--params", "criteria.yaml") == set()
    assert "floor on Pd" in gate(cli, "worse.json", "--params", "criteria.yaml")


def test_criteria_and_context_classes_from_a_project(files, cli):
    params = (Path(__file__).parents[3] / "params.yaml").read_text()
    write(files, {"params.yaml": params.replace("gate: {}", "gate: {floors: {named: {gun: 0.9}}}")})
    options = "--params", "params.yaml", "--model", "fer"
    assert gate(cli, "good.json", *options, truth="people.json") == set()
    assert gate(cli, "worse.json", *options, truth="people.json") == {"floor on Pd for class gun"}
    done = cli("gate", "truth.json", "good.json", *THRESHOLDS, "--params", "params.yaml")
    assert (done.status, "--model: gema, fer, eod" in done.err) == (2, True)


def test_the_verdict_in_words_and_as_a_report(files, cli):
    done = cli("gate", "truth.json", "worse.json", *THRESHOLDS, "--champion", "good.json", "--report", "out/r.html")
    assert (done.status, done.out.splitlines()[0]) == (1, "Verdict: fail.")
    assert "from 100.0% to 80.0% on 200 threats" in done.out
    assert "No: it failed the gate" in (files / "out" / "r.html").read_text()


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--review", 0.6], 2, "no higher than the alarm's"),
        (["--alarm", "nan"], 2, "from 0 to 1"),
        (["--champion", "good.json", "--champion-alarm", 0.1], 2, "--champion-review is 0.3"),
        (["--earlier", "good.json"], 2, "need --champion"),
        (["--champion", "good.json", "--champion-alarm", 0.4, "--earlier", "good.json"], 2, "0 --earlier-alarm"),
        (["--champion", "good.json", "--earlier-review", 0.2], 2, "0 --earlier and 1 --earlier-review"),
        (["--champion", "absent.json"], 2, "absent.json does not exist"),
        (["--champion", "empty.json"], 1, "cannot stand for a champion"),
        (["--params", "absent.yaml"], 2, "absent.yaml does not exist"),
        (["--params", "typo.yaml"], 1, "gate.floor is not a setting"),
        (["--params", "empty.yaml"], 1, "should be a map"),
        (["--params", "budget.yaml"], 1, "pfa_by_class has pistol"),
        (["--slice", "lane"], 2, "have no 'lane'"),
        (["--group", "person"], 2, "have no 'person'"),
        (["--report", "truth.json"], 2, "should end in .html"),
    ],
)
def test_a_wrong_call_gives_no_verdict(files, cli, options, status, words):
    write(files, {"typo.yaml": "gate: {floor: {}}", "empty.yaml": ""})
    write(files, {"budget.yaml": "package: {alarm: {pfa_by_class: {pistol: 0.01}}}"})
    done = cli("gate", "truth.json", "good.json", *THRESHOLDS, *options)
    assert (done.status, done.out) == (status, "")
    assert words in done.err
