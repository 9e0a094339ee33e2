"""The whole pipeline on a tiny sample, through `dvc repro`, as a user runs it."""

import io
import json
import os
import re
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from mlflow import MlflowClient
from PIL import Image

from threatscope import Detector
from threatscope.config.paths import ProjectPaths
from threatscope.core.files import read_json, sha256_of
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.pipeline.dvc import dvc_command
from threatscope.pipeline.installation import PACKAGE_FOLDER
from threatscope.pipeline.project.create import create

from builders import encoded
from projects import DATA_STAGES, command, run_stages, whole_project

MODELS = ("gema", "fer", "eod")
# Loaded by every Python process of a run. It notes and blocks any attempt to reach beyond this machine.
GUARD = """
import os, sys
def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        with open(os.path.join(os.path.dirname(__file__), "attempts"), "a") as log:
            print(host, sys.argv, file=log)
        raise OSError("blocked")
sys.addaudithook(guard)
"""


def ran(said):
    return re.findall(r"Running stage '(.+?)'", said)


def ahead_on_path(folder):
    """A value for PYTHONPATH that keeps what is on it already, such as the code under test."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def guarded_shell(project, guard, cache):
    """Returns a function that runs commands in the project. Their attempts to connect go to `guard`/attempts."""
    guard.mkdir(exist_ok=True)
    (guard / "sitecustomize.py").write_text(GUARD)
    return partial(command, project.root, PYTHONPATH=ahead_on_path(guard), XDG_CACHE_HOME=str(cache))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The finished project. Tests only read it: one that changes anything takes a copy."""
    guard = tmp_path_factory.mktemp("guard")
    project = whole_project(tmp_path_factory.mktemp("sample") / "my project")
    shell = guarded_shell(project, guard, guard / "cache")
    shell("git", "add", "-A")
    shell("git", "commit", "-m", "Start")
    said = shell(*dvc_command("repro")).said
    shell("git", "add", "-A")
    shell("git", "commit", "-m", "Train")
    return SimpleNamespace(
        project=project,
        said=said,
        shell=shell,
        cache=guard / "cache",
        attempts=guard / "attempts",
        dvc=lambda *arguments: shell(*dvc_command(*arguments)),
    )


def copy_project(project, folder, *without):
    shutil.copytree(project.root, folder, symlinks=True, ignore=shutil.ignore_patterns("local", "tmp", *without))
    return ProjectPaths(folder)


@pytest.fixture
def copy(run, tmp_path):
    """The finished project in another folder, without its store."""
    return copy_project(run.project, tmp_path / "copy", "mlflow.db*", "mlruns")


def test_a_run_opens_no_outside_connection(run, tmp_path):
    assert "register" in ran(run.said)
    assert not run.attempts.exists(), run.attempts.read_text()
    # The guard does notice. This only raises the event: nothing is sent.
    shell = guarded_shell(run.project, tmp_path, run.cache)
    shell(sys.executable, "-c", "import sys; sys.audit('socket.getaddrinfo', 'example.invalid')", check=False)
    assert "example.invalid" in (tmp_path / "attempts").read_text()


def test_the_output_is_quiet_and_nothing_is_left_to_do(run):
    assert not re.search("Traceback|Warning|WARNING", run.said)
    assert json.loads(run.dvc("status", "--json").stdout) == {}
    assert ran(run.dvc("repro").said) == []
    status = json.loads(run.shell("threatscope", "status", "--json").stdout)
    assert status["models"] == {name: {"champion": None, "challenger": 1, "versions": [1]} for name in MODELS}
    assert status["stale"] == []
    assert list(run.project.checkpoints.iterdir()) == []


def test_no_image_copy_or_group_crosses_splits_in_any_derived_dataset(run):
    for name in ("xray", "body", "photos"):
        tables = [
            Dataset.load(run.project.derived(name, step)).images.filter(pl.col("uses") > 0)
            for step in ("split", "balance", "bootstrap")
        ]
        for key in ("sha256", "copies", "group"):
            assert all(
                len(set(splits)) == 1
                for splits in pl.concat(tables).drop_nulls(key).group_by(key).agg("split")["split"]
            )
        assert all(
            table.filter(pl.col("split") != "train").equals(tables[0].filter(pl.col("split") != "train"))
            for table in tables
        )
        assert tables[0]["group"].n_unique() == (10 if name == "body" else 1)


def test_the_data_is_the_same_when_it_is_made_again(run, tmp_path):
    again = create(tmp_path, 60)
    for name in ("xray", "body", "photos"):
        run_stages(again, name, *DATA_STAGES, "report")

    def hashes(project):
        return {
            project.relative(path): sha256_of(path) for path in (project.root / "data").rglob("[!.]*") if path.is_file()
        }

    assert hashes(again) == hashes(run.project)


def test_runs_hold_parameters_curves_the_data_and_the_commit(run):
    client = MlflowClient(f"sqlite:///{run.project.root}/mlflow.db")
    for name in MODELS:
        data = client.get_run(client.get_model_version_by_alias(name, "challenger").run_id).data
        assert (data.params["network"], data.params["lr"], len(data.tags["data_sha256"])) == (name, "0.004", 64)
        assert data.tags["mlflow.source.git.commit"] == run.project.git("rev-parse", "HEAD~")
        assert {"box_loss", "val_map50", "test_map50"} <= set(data.metrics)
    assert not [path for path in (run.project.root / "mlruns").rglob("*.html") if "data:image" in path.read_text()]


def test_the_registered_model_takes_raw_bytes_in_a_new_process_and_filters_them(run):
    image = run.project.raw("body") / "images" / "scan_0000.jpg"
    script = (
        "import base64, json, sys, mlflow, pandas\n"
        "model, raw = mlflow.pyfunc.load_model('models:/fer@challenger'), open(sys.argv[1], 'rb').read()\n"
        "table = pandas.DataFrame({'image': [base64.b64encode(raw).decode(), sys.argv[1]]})\n"
        "print(json.dumps([model.predict(given) for given in ([raw], raw, table)]))"
    )
    listed, alone, table = json.loads(run.shell(sys.executable, "-c", script, image).stdout)
    detector = Detector.load(run.project.model("fer").bundle)
    assert listed == alone == table[:1] == [result.as_json() for result in detector.scan(image.read_bytes())]
    assert table[1]["decision"] == "error"

    from threatscope.core.letterbox import resize_longer_side

    sha256 = Dataset.load(run.project.derived("body", "split")).images["sha256"][0]
    trained_on, raw = (
        resize_longer_side(Shards(run.project.derived("body", step)).pixels(sha256), 64)
        for step in ("denoised", "original")
    )
    served = detector.prepare(image).rgb
    assert np.array_equal(served, trained_on)
    assert not np.array_equal(served, raw)


def test_dvc_shows_metrics_and_plots(run, tmp_path):
    assert re.search(r"map50 .*pd .*synthetic.*reports/gema/metrics.json", run.dvc("metrics", "show").stdout, re.DOTALL)
    run.dvc("plots", "show", "--out", tmp_path)
    assert "val_map50" in (tmp_path / "index.html").read_text()


def test_an_experiment_with_another_learning_rate_reruns_one_model_and_no_data(run, tmp_path):
    project = copy_project(run.project, tmp_path / "copy")
    shell = guarded_shell(project, tmp_path / "guard", run.cache)
    said = shell(*dvc_command("exp", "run", "--temp", "-S", "models.eod.train.lr=0.001")).said
    assert ran(said) == ["prepare", "train@eod", "package@eod", "evaluate@eod", "register"]
    client = MlflowClient(f"sqlite:///{project.root}/mlflow.db")
    assert client.get_run(client.get_model_version("eod", "2").run_id).data.params["lr"] == "0.001"
    assert not (tmp_path / "guard" / "attempts").exists()


def test_a_new_store_is_filled_from_files_without_training(copy):
    assert ran(command(copy.root, *dvc_command("repro")).said) == ["prepare", "register"]
    client = MlflowClient(f"sqlite:///{copy.root}/mlflow.db")
    run_id = client.get_model_version_by_alias("gema", "challenger").run_id
    assert len(client.get_metric_history(run_id, "box_loss")) == 1


def test_a_changed_label_moves_no_pixels_and_shows_in_the_diff(copy):
    table = copy.raw("body") / "boxes.csv"
    table.write_text(table.read_text().replace("scan_0000.jpg,gun,", "scan_0000.jpg,person,"))
    pixels = {path: sha256_of(path) for path in copy.derived("body", "original").iterdir()}
    assert ran(command(copy.root, *dvc_command("repro", "denoise@body", "split@body")).said) == [
        "prepare",
        "ingest@body",
        "validate@body",
        "split@body",
    ]
    assert pixels == {path: sha256_of(path) for path in copy.derived("body", "original").iterdir()}
    changes = json.loads(command(copy.root, "threatscope", "diff", "body@HEAD", "--json").stdout)
    assert (changes["relabelled"], changes["moved"]) == (["images/scan_0000.jpg"], [])


def test_bad_data_stops_at_validate_and_names_its_files(copy):
    raw = copy.raw("xray")
    (raw / "images" / "bag_0003.jpg").write_bytes(
        encoded(Image.open(io.BytesIO((raw / "images" / "bag_0003.jpg").read_bytes())), "JPEG")[:900]
    )
    (raw / "labels" / "bag_0004.txt").write_text("0 0.5 0.5 0.2 0.2\n7 0.5 0.5 0.2 0.2\n")
    done = command(copy.root, *dvc_command("repro"), check=False)
    assert (done.returncode, ran(done.said)[-1]) == (255, "validate@xray")
    assert "data/raw/xray/images/bag_0003.jpg: the image is damaged" in done.said
    assert "data/raw/xray/labels/bag_0004.txt, line 2: class 7, but data.yaml names only 3 classes" in done.said
    assert "Traceback" not in done.said


def test_a_bad_setting_stops_the_run_before_any_work(copy):
    copy.params.write_text(copy.params.read_text().replace("minutes:", "minuts:", 1))
    done = command(copy.root, *dvc_command("repro"), check=False)
    assert (ran(done.said), "train.minuts is not a setting" in done.said) == (["prepare"], True)
    assert read_json(copy.model("eod").report / "metrics.json")["synthetic"]


def test_a_change_to_a_layer_retrains_without_redoing_data_and_a_comment_does_neither(copy, tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "template")
    code = shutil.copytree(PACKAGE_FOLDER, tmp_path / "code" / "threatscope", ignore=ignored)

    def stale():
        environment = {"PYTHONPATH": ahead_on_path(code.parent), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        command(copy.root, *dvc_command("repro", "prepare"), **environment)
        status = json.loads(command(copy.root, *dvc_command("status", "--json")).stdout)
        return {name.partition("@")[0] for name in status}

    with (code / "core" / "errors.py").open("a") as module:
        module.write("# A comment.\n")
    assert stale() == {"register"}, "the same logic elsewhere is the same code"
    layer = code / "models" / "layers" / "attention.py"
    layer.write_text(layer.read_text().replace("padding=1", "padding=2"))
    assert stale() == {"train", "package", "evaluate", "register"}


def test_the_flow_walks_dvcs_graph(copy, tmp_path):
    shutil.rmtree(copy.derived("xray", "original"))
    said = command(
        copy.root, sys.executable, "flows/pipeline.py", "denoise@xray", PREFECT_HOME=str(tmp_path / "prefect")
    ).said
    tasks = re.findall(r"Task run '(.+?)' - Finished in state Completed", said)
    assert set(tasks[:2]) == {"prepare", "data/raw/xray.dvc"}
    assert tasks[2:] == [
        "ingest@xray",
        "validate@xray",
        "denoise@xray",
    ]
    assert Shards(copy.derived("xray", "original")).hashes()
