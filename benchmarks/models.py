"""Trains models on the real sets, for the benchmarks that need weights. They are trained once, and kept."""

import os
import shutil
from pathlib import Path

import cv2
import polars as pl
from ruamel.yaml import YAML

from benchmarks.timing import real_data, time_command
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
    "full-size": {"dataset": "xray-full-size", "network": "yolov8", "steps": 1500, "image_size": 416},
}
_OPTIONS = {"body": ["--group", "person", "--context", "HUMAN", "--rename", "*=object"]}


def prepare_project(dataset):
    """Return the benchmarks' project, in which `dataset` has been added and has been through the data stages."""
    folder = Path(os.environ.get("THREATSCOPE_BENCHMARK_PROJECT") or Path(os.environ["YOLO_CONFIG_DIR"]) / "benchmarks")
    project = ProjectPaths(folder) if (folder / "params.yaml").exists() else create(folder, 50)
    if not project.raw(dataset).exists() or is_untouched_sample(project.raw(dataset)):
        source = _write_enlarged_set(project) if dataset == "xray-full-size" else real_data() / dataset
        time_command(project.root, "threatscope", "add", dataset, source, "--no-best-start", *_OPTIONS.get(dataset, []))
    if not project.derived(dataset, "denoised").exists():
        for stage in ("ingest", "validate", "split", "balance", "bootstrap", "denoise"):
            run_stage(project, stage, dataset)
    return project


def make_job(settings):
    """Return the training job for a model's `train` settings, in the benchmarks' project."""
    project = prepare_project(settings.dataset)
    write_fingerprints(project)
    return job_for(Store(project, Tracking()), settings.dataset, settings)


def package_model(name, settings=None):
    """Return the project with the model `name` packaged afresh. Its `train` settings are by default those in `MODELS`.

    It is trained first if it has no weights.
    """
    settings = settings or MODELS[name]
    project = prepare_project(settings["dataset"])
    folders = project.model(name)
    yaml = YAML(typ="safe")
    params = yaml.load(project.params)
    train = {"data": "split", "pixels": "original", "size": "n"} | settings
    params["models"][name] = {"train": train, "package": {}, "evaluate": {}, "gate": {}}
    yaml.dump(params, project.params)
    if not (folders.run / "seen.parquet").exists():
        run_stage(project, "train", name)
    shutil.rmtree(folders.bundle, ignore_errors=True)
    run_stage(project, "package", name)
    return project


def image_files(project, dataset, part):
    """Return the raw files of the images in `part`, which is a subset of the dataset named `dataset`."""
    return [project.raw(dataset) / name for name in part.images["name"]]


def trim_to_whole_batches(part, batch):
    """Return a dataset without its last images, so that it fills whole batches of size `batch`."""
    return part.where(pl.int_range(pl.len()) < len(part.images) - len(part.images) % batch)


def _write_enlarged_set(project):
    """Write the X-ray scans at their scanner's size. Return the folder.

    They are enlarged, so they are softer than the scanner's own images.
    """
    source = real_data() / "xray"
    folder = project.local / "enlarged"
    for split in ("train", "valid", "test"):
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True, exist_ok=True)
        for image in sorted((source / split / "images").iterdir()):
            pixels = cv2.resize(cv2.imread(str(image)), FULL_SIZE_WH, interpolation=cv2.INTER_CUBIC)
            cv2.imwrite(str(folder / split / "images" / image.name), pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])
            label_file = Path(split, "labels", f"{image.stem}.txt")
            shutil.copyfile(source / label_file, folder / label_file)
    shutil.copyfile(source / "data.yaml", folder / "data.yaml")
    return folder
