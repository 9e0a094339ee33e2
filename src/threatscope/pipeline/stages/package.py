"""package: the trained weights in their fastest sound variant, with thresholds chosen on validation data."""

import logging

import polars as pl
import torch

from threatscope.config.package import Package
from threatscope.config.params import Params
from threatscope.config.paths import ModelFolders, ProjectPaths
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.core.files import read_json, write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.packaging.variants import Variants
from threatscope.runtime.bundle import IN_INT8, Bundle, Engine
from threatscope.runtime.image_checks import ImageChecks

logger = logging.getLogger(__name__)

# What each setting tries, in order. The reference is the last resort of all.
ENGINES: dict[str, list[Engine]] = {
    "cuda": ["cuda"],
    "int8": [*IN_INT8, "openvino"],
    "openvino": ["openvino"],
    "torch": [],
}

SETTINGS = (Package,)


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Package the model `name`, and delete the checkpoint of its training."""
    model = params.model(name)
    package_model(project, project.model(name), model.train.dataset, model.package)
    project.drop_checkpoint(project.model(name))


def package_model(project: ProjectPaths, folders: ModelFolders, dataset: str, settings: Package) -> None:
    runtime = _runtime(folders, settings)
    trained, split = Bundle.load(folders.run), Dataset.load(project.derived(dataset, "split"))
    aspect = pl.max_horizontal("width", "height") / pl.min_horizontal("width", "height")
    tiling = {"aspect": split.in_split("train").images.select(aspect.quantile(0.99)).item(), "tile": settings.tile}
    steps = trained.manifest.preprocessing.model_copy(update=tiling)
    variants = Variants(
        trained.with_changes({}, preprocessing=steps, package=settings),
        split,
        Shards(project.derived(dataset, "original")),
    )
    chosen = variants.fastest(ENGINES[runtime]) or variants.reference
    bundle, map50 = variants.finished(chosen)
    bundle.save(folders.bundle)

    scored = {"val_map50": map50, "validation_sha256": variants.validation.digest()}
    write_json(folders.bundle / "validation.json", scored)
    write_json(folders.bundle / "variants.json", variants.as_json())
    for one in (variants.reference, *variants.tried):
        role = "served" if one is chosen else "reference" if one is variants.reference else "refused"
        logger.info(f"{folders.name}: {one} ({role})")
    if checks := ImageChecks.from_files(bundle.files):
        logger.info(f"{folders.name}: checks on images: {format_list(checks.limits.reasons)}")
    for note in dict.fromkeys(bundle.operating_points["alarm"].notes + bundle.operating_points["review"].notes):
        logger.info(f"{folders.name}: {note}")


def _runtime(folders: ModelFolders, settings: Package) -> str:
    if settings.runtime == "cuda" and not torch.cuda.is_available():
        raise ThreatscopeError(f"{folders.name}: package.runtime is cuda, but this machine has no GPU to score it on.")
    if settings.runtime != "auto":
        return settings.runtime
    if torch.cuda.is_available():
        return "cuda"
    return "openvino" if read_json(folders.run / "run.json")["params"]["recipe"] == "quick" else "int8"
