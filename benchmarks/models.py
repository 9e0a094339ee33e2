"""Models trained on the real sets, for the benchmarks that need weights. They are trained once, and kept."""

import os
import shutil
from pathlib import Path

import cv2
import polars as pl
from ruamel.yaml import YAML

from benchmarks.timing import real_data, timed
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.datasets.sample.marker import is_untouched_sample
from threatscope.pipeline.installation import write_fingerprints
from threatscope.pipeline.project.create import create
from threatscope.pipeline.stages.dispatch import run_stage
from threatscope.pipeline.stages.train import job_for
from threatscope.release.registry.store import Store

FULL_SIZE_WH = 1225, 954  # OPIXray's own. The set at hand was squeezed to 416 x 416.
MODELS = {
    "yolov8": {"dataset": "xray", "network": "yolov8", "steps": 1500, "image_size": 416},
    "gema": {"dataset": "xray", "network": "gema", "steps": 1000, "image_size": 416},
    "fer": {"dataset": "body", "network": "fer", "steps": 1200, "data": "bootstrap", "pixels": "denoised"},
    "eod": {"dataset": "photos", "network": "eod", "steps": 600, "image_size": 256},
    "full-size": {"dataset": "xray-full-size", "network": "yolov8"},  # With the weights of yolov8.
}
_OPTIONS = {"body": ["--group", "person", "--context", "HUMAN", "--rename", "*=object"]}


def prepared(dataset):
    """The project, with the dataset split."""
    folder = Path(os.environ.get("THREATSCOPE_BENCHMARK_PROJECT") or Path(os.environ["YOLO_CONFIG_DIR"]) / "benchmarks")
    project = ProjectPaths(folder) if (folder / "params.yaml").exists() else create(folder, 50)
    if not project.raw(dataset).exists() or is_untouched_sample(project.raw(dataset)):
        source = _enlarged(project) if dataset == "xray-full-size" else real_data() / dataset
        timed(project.root, "threatscope", "add", dataset, source, *_OPTIONS.get(dataset, []))
    if not project.derived(dataset, "denoised").exists():
        for stage in ("ingest", "validate", "split", "balance", "bootstrap", "denoise"):
            run_stage(project, stage, dataset)
    return project


def job_of(settings):
    project = prepared(settings.dataset)
    write_fingerprints(project)
    return job_for(Store(project, Tracking()), settings.dataset, settings)


def packaged(name):
    """The project, with the model packaged by today's code."""
    project, yaml = prepared(MODELS[name]["dataset"]), YAML(typ="safe")
    params, folders = yaml.load(project.params), project.model(name)
    train = {"data": "split", "pixels": "original", "size": "n"} | MODELS[name]
    params["models"][name] = {"train": train, "package": {}, "evaluate": {}, "gate": {}}
    yaml.dump(params, project.params)
    if not (folders.run / "seen.parquet").exists():
        if name == "full-size":
            shutil.copytree(packaged("yolov8").model("yolov8").run, folders.run)
        else:
            run_stage(project, "train", name)
    shutil.rmtree(folders.bundle, ignore_errors=True)
    run_stage(project, "package", name)
    return project


def files_of(project, dataset, part):
    return [project.raw(dataset) / name for name in part.images["name"]]


def without_remainder(part, batch):
    return part.where(pl.int_range(pl.len()) < len(part.images) - len(part.images) % batch)


def _enlarged(project):
    """The validation and test scans, and 256 training scans, back at their scanner's size. They are softer than its."""
    source, folder = real_data() / "xray", project.local / "enlarged"
    for split, most in (("train", 256), ("valid", None), ("test", None)):
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True, exist_ok=True)
        for image in sorted((source / split / "images").iterdir())[:most]:
            pixels = cv2.resize(cv2.imread(str(image)), FULL_SIZE_WH, interpolation=cv2.INTER_CUBIC)
            cv2.imwrite(str(folder / split / "images" / image.name), pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])
            shutil.copyfile(*(root / split / "labels" / f"{image.stem}.txt" for root in (source, folder)))
    shutil.copyfile(source / "data.yaml", folder / "data.yaml")
    return folder
