"""`Project`, called from a folder outside the project, against what the commands give inside it."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from threatscope import Detector, Project, UsageError, evaluate
from threatscope.core.files import read_json

from registries import GOOD, IMAGE, NO_FLOORS, NO_SCISSORS, copy_of, register_once, reset, set_gate


@pytest.fixture(scope="module")
def registered(trained, tmp_path_factory):
    return copy_of(register_once(trained), tmp_path_factory.mktemp("api") / "project")


@pytest.fixture
def project(registered, tmp_path, monkeypatch):
    reset(registered)
    monkeypatch.chdir(tmp_path)
    return Project.open(registered.root / "data")


def test_a_folder_outside_any_project_is_a_wrong_call(tmp_path):
    with pytest.raises(UsageError, match="is not in a project"):
        Project.open(tmp_path)


def test_a_misspelt_folder_does_not_open_the_project_around_it(project):
    with pytest.raises(UsageError, match="is not in a project"):
        Project.open(project.root / "no-such-folder")


def test_evaluate_gives_the_figures_of_the_evaluate_stage(project):
    evaluation = project.evaluate(f"gema/{NO_SCISSORS}", resamples=200)
    assert json.loads(json.dumps(evaluation.figures)) == read_json(project.root / "reports/gema/metrics.json")
    assert evaluation.roc["pd"].is_sorted()
    assert evaluation.precision_recall["precision"].mean() == pytest.approx(evaluation.map50)

    page = evaluation._repr_html_()
    assert "data:image/png;base64," in page
    assert "&lt;b&gt;knife" in page
    assert "<b>" not in page


def test_compare_names_the_better_model(project):
    comparison = project.compare(project.detector(f"gema/{GOOD}"), f"gema/{NO_SCISSORS}", resamples=200)
    assert comparison.better == f"gema/{GOOD}"
    overall = comparison.differences.filter(metric="map50").row(0, named=True)
    assert overall["difference"] == pytest.approx(overall["second"] - overall["first"])
    assert comparison.throughput["model"].to_list() == [f"gema/{GOOD}", f"gema/{NO_SCISSORS}"]


def test_a_promoted_model_is_in_the_history_and_scans(project, registered, cli, monkeypatch):
    set_gate(registered, floors=NO_FLOORS)
    result = project.promote(f"gema/{GOOD}", reason="For the trial", override=True)
    assert (result.promoted, result.model, result.version) == (True, "gema", GOOD)
    assert project.status().models["gema"]["champion"] == GOOD

    detector = project.detector("gema")
    assert detector.version == f"gema/{GOOD}"
    assert detector.scan(project.root / IMAGE)[0].error is None

    today = datetime.now(UTC)
    assert project.history("gema", at=today).champion == GOOD
    assert project.history("gema", at=(today - timedelta(days=1)).date()).champion is None
    monkeypatch.chdir(project.root)
    assert cli("history", "gema").out == f"{project.history('gema')}\n"
    assert json.loads(cli("history", "gema", "--json").out) == project.history("gema").as_json()


def test_a_detector_brings_the_list_of_its_training_images_from_its_own_project(project):
    detector = project.detector(f"gema/{GOOD}")
    rename = {"knife": detector.manifest.classes[1]}
    evaluation = evaluate(detector, project.root / "data/raw/xray", rename=rename, resamples=200)
    assert "was trained or tuned on" in evaluation.figures["notes"][0]


@pytest.mark.parametrize("reason", [None, " ", "x" * 2001])
def test_an_override_needs_a_reason_that_fits_the_record(project, reason):
    with pytest.raises(UsageError, match="reason"):
        project.promote("gema", override=True, reason=reason)
    assert project.history("gema").entries == []


def test_configure_keeps_comments_and_changes_only_the_entry_that_it_names(project):
    params = project.root / "params.yaml"
    params.write_text(
        "datasets:\n"
        "  xray: {ingest: {}, validate: {}, split: {}, balance: {}, bootstrap: {}, denoise: {}}\n"
        "models:\n"
        "  first: &model\n"
        "    train:\n"
        "      dataset: xray # Ours.\n"
        "      data: split\n"
        "      pixels: original\n"
        "      network: gema\n"
        "    package: &package {}\n"
        "    evaluate: {}\n"
        "    gate: {}\n"
        "  second: *model\n"
        "  third:\n"
        "    <<: *model\n"
        "tracking: {}\n"
    )
    project.configure({"models.first.train.steps": 7, "models.third.package.alarm.pfa": 0.01})
    models = project.params.models
    assert [model.train.steps for model in models.values()] == [7, None, None]
    assert [model.package.alarm.pfa for model in models.values()] == [0.05, 0.05, 0.01]
    assert "# Ours." in params.read_text()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("models.gema.train.stepz", 5, "stepz"),
        ("models.gema.train.steps", "many", "steps"),
        ("models.gema.train.steps", object(), "plain values"),
        ("models.gema.train.network.size", "n", "not a section"),
    ],
)
def test_configure_changes_nothing_if_a_value_is_wrong(project, key, value, message):
    before = (project.root / "params.yaml").read_bytes()
    with pytest.raises(UsageError, match=message):
        project.configure({"models.gema.train.seed": 3, key: value})
    assert (project.root / "params.yaml").read_bytes() == before


def test_configure_writes_through_a_link_and_keeps_the_line_ends(project, tmp_path):
    params = project.root / "params.yaml"
    shared = tmp_path / "shared.yaml"
    shared.write_bytes(params.read_bytes().replace(b"\n", b"\r\n"))
    params.unlink()
    params.symlink_to(shared)
    project.configure({"models.gema.train.seed": 3})
    assert params.is_symlink()
    assert b"seed: 3\r\n" in shared.read_bytes()


def test_a_detector_takes_its_project_as_text_and_names_one_that_is_missing(project, monkeypatch):
    assert Detector.load(f"gema/{GOOD}", project=str(project.root)).version == f"gema/{GOOD}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project.root}/mlflow.db")
    with pytest.raises(UsageError, match="elsewhere is not in a project"):
        Detector.load(f"gema/{GOOD}", project="elsewhere")


def test_evaluate_gives_the_models_own_metrics(project):
    (project.root / "counting.py").write_text(
        "def share(images, truth, predictions):\n    return predictions['on_threat'].mean()\n"
    )
    project.configure({"models.gema.evaluate.metrics.share": "counting:share"})
    assert 0 < project.evaluate(f"gema/{GOOD}").figures["custom"]["share"] <= 1
