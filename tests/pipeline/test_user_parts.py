"""The three examples go through one project, from the data to a promotion, and a scan that runs none of their code."""

import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from threatscope import Detector, Project
from threatscope.api.export import export_model
from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json
from threatscope.models.inference import load_model
from threatscope.orchestration.job_archive import JobArchive
from threatscope.pipeline.dvc import stale_stages
from threatscope.pipeline.project.opening import prepare_for_work
from threatscope.pipeline.project.restore import restore
from threatscope.pipeline.stages.dispatch import run_stage
from threatscope.pipeline.studies.study import run_study
from threatscope.pipeline.user_parts import parts_fingerprint, with_network_code
from threatscope.release.registry.names import Reference
from threatscope.runtime.bundle import MANIFEST, WEIGHTS, Bundle

from builders import write
from projects import command, editing, record_of, reproduce_in_process, small_project

EXAMPLES = Path(__file__).parents[2] / "examples"
FILES = ("custom_network.py", "augmentation.py", "metric.py")


@pytest.fixture(scope="module")
def reproduced(tmp_path_factory):
    network = {"path": "parts.custom_network:TinyNet", "arguments": {"width": 16}}
    train = {"network": network, "augmentation": "parts.augmentation:pipeline", "switches": {}, "size": None}
    train |= {"epochs": None, "steps": 300, "image_size": 96, "batch": 8, "lr": 0.01}
    project = small_project(tmp_path_factory.mktemp("own") / "project", images=300, **train)
    write(project.root / "parts", {name: (EXAMPLES / name).read_text() for name in FILES} | {"limits.py": "SIDE = 999"})
    with (project.root / "parts" / "metric.py").open("a") as file:
        file.write("\nfrom parts import limits\n")
    with editing(project) as params:
        metric = {"path": "parts.metric:small_threats_caught", "arguments": {"longest_side": 999}}
        params["models"]["gema"] |= {
            "package": {},
            "evaluate": {"metrics": {"small": metric}, "resamples": 200},
            "gate": {"floors": {"map50": 0.1, "pd": 0.1, "metrics": {"small": 0.3}}},
        }
    reproduce_in_process(project, "register")
    return project


@pytest.fixture
def project(reproduced, tmp_path):
    """A copy, whose links lead to its own files."""
    copy = ProjectPaths(shutil.copytree(reproduced.root, tmp_path / "copy", symlinks=True))
    run_stage(copy, "prepare")
    return copy


def edit(project, name, old, new):
    file = project.root / "parts" / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_each_example_is_short():
    assert all(len((EXAMPLES / name).read_text().splitlines()) < 60 for name in FILES)


def test_the_network_learns_and_the_metric_is_reported(reproduced):
    report = reproduced.model("gema").report
    figures = read_json(report / "metrics.json")
    assert figures["map50"] > 0.5
    assert figures["custom"]["small"] == figures["decisions"][1]["pd"]["value"]
    assert "parts.metric:small_threats_caught" in (report / "report.html").read_text()
    record = record_of(reproduced)
    run = record.versions.store.client.get_run(record.versions.in_store()[0].run_id)
    assert run.data.metrics["test_custom/small"] == figures["custom"]["small"]
    assert run.data.params["network"] == "parts.custom_network:TinyNet"


def test_a_promoted_model_is_restored_with_its_code_and_served_without_it(reproduced, tmp_path):
    promotion = Project(reproduced).promote("gema")
    assert promotion.promoted, [check for check in promotion.checks if check.blocks]
    assert {check.name: check.result for check in promotion.checks}["floor on the metric small"] == "pass"
    record = record_of(reproduced)
    entries = record.entries()
    (metric,) = entries[-1].judgement["user_metrics"]
    fingerprint = read_json(reproduced.parts_fingerprint("gema", "evaluate"))
    assert metric["code_sha256"] == fingerprint["code"]["metrics.small"]

    restored = restore(record, record.versions.resolve(Reference.parse("gema/1"), entries), tmp_path / "restored")
    assert "project's own code" in (restored.root / "card.md").read_text()
    models = [load_params(project.params).model("gema") for project in (reproduced, restored)]
    assert parts_fingerprint(models[0]) == parts_fingerprint(models[1])

    shutil.rmtree(restored.root / "parts")
    write(restored.root, {"parts/custom_network.py": "open('mark', 'w')\nTinyNet = None"})
    image = sorted(reproduced.raw("xray").rglob("*.jpg"))[0]
    script = (
        "import sys, json, threatscope; result, = threatscope.Detector.load('models/gema').scan(sys.argv[1]);"
        "print(json.dumps([result.decision, 'torch' in sys.modules]))"
    )
    scanned = json.loads(command(restored.root, sys.executable, "-c", script, image).stdout)
    assert scanned == [Detector.load(reproduced.model("gema").bundle).scan(image)[0].decision, False]
    assert not (restored.root / "mark").exists()


def test_no_loader_imports_what_a_manifest_names(reproduced, tmp_path, monkeypatch):
    write(tmp_path, {"marking.py": f"open({str(tmp_path / 'mark')!r}, 'w')\nNet = None"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(reproduced.model("gema").bundle, tmp_path / "bundle", copy_function=shutil.copyfile)
    manifest = read_json(folder / MANIFEST)
    manifest["network"]["code"]["path"] = "marking:Net"
    manifest["variant"] = {"backend": "torch"}
    write(folder, {MANIFEST: manifest})
    with pytest.raises(ThreatscopeError, match="never loaded"):
        Detector.load(folder)
    with pytest.raises(ThreatscopeError, match="never loaded"):
        load_model(Bundle.load(folder))
    with pytest.raises(ThreatscopeError, match="Name it as a model"):
        with_network_code(Bundle.load(folder), load_params(reproduced.params))
    assert not (tmp_path / "mark").exists()


def test_an_edit_makes_only_its_stage_stale(project):
    def stale_after_prepare():
        assert "prepare" in stale_stages(project), "plain DVC sees the edit"
        reproduce_in_process(project, "prepare")
        return {stage for stage in stale_stages(project) if stage.endswith("@gema")}

    reproduce_in_process(project, "prepare")
    assert "prepare" not in stale_stages(project)
    edit(project, "custom_network.py", "# Almost", "# Nearly")
    assert stale_after_prepare() == set()
    edit(project, "limits.py", "999", "998")
    assert stale_after_prepare() == {"evaluate@gema"}
    edit(project, "limits.py", "998", "999")
    edit(project, "augmentation.py", "p=0.5", "p=0.4")
    assert stale_after_prepare() == {"train@gema"}

    edit(project, "metric.py", "from parts import limits", "")
    (project.root / "parts" / "limits.py").unlink()
    (broken_link,) = (link for link in project.part_links.iterdir() if not link.exists())
    assert broken_link.name.endswith("limits.py--if-gone-run-threatscope-status"), "DVC's error shows this name"
    prepare_for_work(project)
    assert stale_after_prepare() == {"train@gema", "evaluate@gema"}


def test_prepare_finds_a_wrong_part_and_reading_the_settings_imports_none(project):
    edit(project, "custom_network.py", "class TinyNet(Model)", "class TinyNet(nn.Module)")
    with pytest.raises(
        ThreatscopeError, match=r"models.gema.train.network is .*custom_network.py, line \d+: a network"
    ):
        run_stage(project, "prepare")
    shutil.rmtree(project.root / "parts")
    assert prepare_for_work(project).model("gema").train.augmentation
    with pytest.raises(ThreatscopeError, match="There is no parts/custom_network"):
        run_stage(project, "prepare")


def test_a_worker_trains_from_the_archive_starting_from_the_bundle(project, tmp_path):
    shutil.copytree(project.model("gema").bundle, project.root / "parent")
    with editing(project) as params:
        params["models"]["gema"]["train"] |= {"steps": 2, "weights": "parent"}
    run_stage(project, "prepare")
    archive = JobArchive.for_stage(project, "train@gema")
    worker = ProjectPaths(tmp_path / "worker")
    zipfile.ZipFile(io.BytesIO(archive.to_zip())).extractall(worker.root)
    for output in archive.data:  # In place of `dvc pull`.
        shutil.copytree(project.root / output, worker.root / output)
    assert sorted(file.name for file in (worker.root / "parts").iterdir()) == ["augmentation.py", "custom_network.py"]
    run_stage(worker, "train", "gema")
    assert read_json(worker.model("gema").run / "run.json")["results"]["carried"] == 1
    assert read_json(worker.parts_fingerprint("gema", "train")) == read_json(project.parts_fingerprint("gema", "train"))


def test_a_graph_that_falls_behind_stops_packaging(project):
    scores = "best_classes(logits.sigmoid()"
    edit(project, "custom_network.py", scores, f"{scores} * (0.0 if torch.onnx.is_in_onnx_export() else 1.0)")
    with pytest.raises(ThreatscopeError, match="has changed since this model was trained"):
        run_stage(project, "package", "gema")
    run = project.model("gema").run
    manifest = read_json(run / MANIFEST)
    manifest["network"]["code_sha256"] = json.loads(parts_fingerprint(load_params(project.params).model("gema").train))[
        "code"
    ]["network"]
    (run / MANIFEST).unlink()
    write(run, {MANIFEST: manifest})
    with pytest.raises(ThreatscopeError, match="no graph scores as well as PyTorch"):
        run_stage(project, "package", "gema")


@pytest.mark.long
def test_export_takes_the_code_from_the_settings(reproduced, tmp_path):
    bundle = str(reproduced.model("gema").bundle)
    reference, exported = export_model(reproduced, load_params(reproduced.params), bundle, tmp_path / "out", "onnx")
    assert exported.map50 == pytest.approx(reference.map50, abs=0.005)
    assert (tmp_path / "out" / "model.onnx").is_file()


@pytest.mark.long
def test_a_study_compares_own_networks_and_sees_an_edit(project):
    write(project.root, {"mine.yaml": "backbone: [[-1, 1, Conv, [8, 9, 8]]]\nhead: [[[0], 1, Detect, [nc]]]"})
    table = {"wide": {"network.arguments.width": 24}, "layout": {"network": "mine.yaml"}}

    def reproduce(targets):
        for target in targets:
            reproduce_in_process(project, target)

    assert len(run_study(project, load_params(project.params), "own", "gema", table, {"steps": 2}, 1, reproduce)) == 2
    files = [project.trial(f"own/{row}-seed0").run / "run.json" for row in table]
    before = [read_json(file)["id"] for file in files]
    edit(project, "custom_network.py", "-4)", "-3)")
    run_study(project, load_params(project.params), "own", "gema", table, {"steps": 2}, 1, reproduce)
    assert [read_json(file)["id"] == run_id for file, run_id in zip(files, before, strict=True)] == [False, True]


@pytest.mark.long
def test_two_devices_train_own_parts_and_mlflow_serves_the_result(reproduced, project):
    import mlflow
    import pandas

    with editing(project) as params:
        params["models"]["gema"]["train"] |= {"steps": 2, "devices": 2}
    run_stage(project, "train", "gema")
    assert (project.model("gema").run / WEIGHTS).is_file()

    mlflow.set_tracking_uri(record_of(reproduced).versions.store.uri)
    try:
        served = mlflow.pyfunc.load_model("models:/gema/1")
    finally:
        mlflow.set_tracking_uri(None)
    image = sorted(reproduced.raw("xray").rglob("*.jpg"))[0]
    assert len(served.predict(pandas.DataFrame({"image": [image.read_bytes()]}))) == 1
