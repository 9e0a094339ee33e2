"""A project with five real versions of one model, and ways to act on it."""

import json
import shutil
from dataclasses import replace

import polars as pl
import safetensors.torch
from bs4 import BeautifulSoup
from filelock import FileLock
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from threatscope.config.paths import ProjectPaths
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import Dataset
from threatscope.pipeline.dvc import dvc
from threatscope.release.registry.mlflow_versions import aliases
from threatscope.runtime.bundle import WEIGHTS, Bundle

from projects import DATA_STAGES, command, editing, record_of, run_stages

ODD = "<b>knife (folding)@1"
GOOD, STRICT, LOOSE, SCISSORS_ONLY, NO_SCISSORS = range(1, 6)
IMAGE = "data/raw/xray/images/bag_0001.jpg"
NO_FLOORS = {"map50": 0.0, "pd": 0.0}
WIDE_MARGINS = {"overall": 0.5, "classes": 0.5, "slices": 0.5}


def register_once(trained):
    """Images that show only scissors are `hard`, and knives have an odd name. Workers share one such project."""
    project = ProjectPaths(trained.root.with_name("registered"))
    with FileLock(f"{project.root}.lock"):
        if not (project.root / ".git" / "unpromoted.db").exists():
            shutil.rmtree(project.root, ignore_errors=True)
            leave_out = shutil.ignore_patterns("mlflow.db*", "mlruns", "checkpoints")
            shutil.copytree(trained.root, project.root, symlinks=True, ignore=leave_out)
            _register_five(project)
            command(project.root, "git", "add", "--all")
            command(project.root, "git", "commit", "--quiet", "--message", "Train")
            shutil.copy(project.database, project.root / ".git" / "unpromoted.db")
    return project


def _register_five(project):
    folders, dataset = project.model("gema"), Dataset.load(project.derived("xray", "split"))
    only_scissors = dataset.boxes.filter((pl.col("class") == "scissors").all().over("image"))
    hard = pl.col("name").is_in(only_scissors["image"].implode())
    classes = ["gun", ODD, "scissors"]
    replace(
        dataset,
        info=dataset.info.model_copy(update={"classes": classes}),
        images=dataset.images.with_columns(
            pl.when(hard).then(pl.lit("hard")).otherwise(pl.lit("normal")).alias("slice:difficulty")
        ),
        boxes=dataset.boxes.with_columns(pl.col("class").replace("knife", ODD)),
    ).save(project.derived("xray", "split"))
    with editing(project) as params:
        params["models"]["gema"]["evaluate"] = {"resamples": 200}
        params["models"]["gema"]["gate"] = {}
        params["models"]["gema"]["package"]["runtime"] = "torch"
        params["datasets"]["xray"]["terms"] = "Research only. " + "More terms. " * 500
    run_stages(project, "", "prepare")

    manifest = dict(Bundle.load(folders.run).manifest) | {"classes": classes}
    weights = (folders.run / WEIGHTS).read_bytes()
    for threshold, blind in ((0.3, []), (0.35, []), (0.25, []), (0.3, [0, 1]), (0.3, [2])):
        tensors = safetensors.torch.load(weights)
        for level in range(3):
            tensors[f"model.22.cv3.{level}.2.bias"][blind] = -50
        Bundle.create(folders.run, safetensors.torch.save(tensors), **manifest)
        if threshold == 0.3:  # The others have the weights of the first, and so its validation score.
            run_stages(project, "gema", "package")
        # The model is too good for different budgets to give different thresholds.
        point = OperatingPoint(thresholds=dict.fromkeys(classes, threshold), basis="pfa", budget=0.05)
        Bundle.create(
            folders.bundle, (folders.run / WEIGHTS).read_bytes(), **manifest | {"alarm": point, "review": point}
        )
        run_stages(project, "gema", "evaluate")
        if blind == [2]:  # DVC knows the last version, which stays in the working folder.
            run_stages(project, "xray", "report")
            stages = ("prepare", *DATA_STAGES, "report", "train", "package", "evaluate")
            dvc(project, "commit", "--force", "--quiet", *stages)
        run_stages(project, "", "register")


def copy_of(project, folder):
    _artifact_repos_cache.clear()  # MLflow remembers where a run's artifacts go by its id, which the copy shares.
    return ProjectPaths(shutil.copytree(project.root, folder, symlinks=True))


def reset(project):
    """Back to five versions, no record and a clean working folder."""
    _artifact_repos_cache.clear()
    for folder in (project.releases, project.machine_releases):
        shutil.rmtree(folder, ignore_errors=True)
    project.git("checkout", "--", ".")
    restore_backup(project, project.root / ".git" / "unpromoted.db")


def restore_backup(project, backup):
    """As tools do it: a new file takes the place of the old one."""
    shutil.copy(backup, project.root / "restored.db")
    (project.root / "restored.db").replace(project.database)


def set_gate(project, **gate):
    with editing(project) as params:
        params["models"]["gema"]["gate"] = gate


def store_of(project, uri=None):
    return record_of(project, uri=uri).versions.store


def alias(project, uri=None):
    return aliases(store_of(project, uri), "gema").get("champion")


def move_alias(project, version, uri=None):
    store_of(project, uri).client.set_registered_model_alias("gema", "champion", str(version))


def promote(cli, version, *options):
    """The verdict, and the names of the checks that failed."""
    done = cli("promote", f"gema/{version}" if version else "gema", "--json", *options)
    assert done.out, done.err
    result = json.loads(done.out)
    assert done.status == (0 if result["promoted"] or result["verdict"] == "pass" else 1)
    return result["verdict"], {check["name"] for check in result["checks"] if check["result"] == "fail"}


def audit_words(cli, version, folder):
    """The words of a new audit's page."""
    done = cli("audit", f"gema/{version}", folder)
    assert done.status == 0, done.err
    return " ".join(BeautifulSoup((folder / "index.html").read_text(), "html.parser").get_text().split())


def history(cli, *options):
    done = cli("history", "gema", "--json", *options)
    assert done.status == 0, done.err
    return json.loads(done.out)


def actions(cli):
    return [(entry["action"], entry["version"]) for entry in history(cli)["entries"]]
