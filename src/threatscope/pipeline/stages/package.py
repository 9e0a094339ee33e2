"""The `package` stage: turns a model's trained weights into the bundle that is evaluated, gated and served."""

import logging

from threatscope.config.package import Package
from threatscope.config.params import Params
from threatscope.config.paths import ModelFolders, ProjectPaths
from threatscope.config.training import Train
from threatscope.core.errors import format_list
from threatscope.core.files import read_json, write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.packaging.package import PackagedModel, package_weights
from threatscope.pipeline.user_parts import with_network_code
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.image_checks import ImageChecks

logger = logging.getLogger(__name__)

SETTINGS = (Package, Train)


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Package the model `name`, and delete the checkpoint of its training."""
    model = params.model(name)
    package_model(project, project.model(name), model.train, model.package)
    project.drop_checkpoint(project.model(name))


def package_model(project: ProjectPaths, folders: ModelFolders, train: Train, settings: Package) -> None:
    """Write the bundle of the weights in `folders.run`, with its validation scores beside it, to `folders.bundle`."""
    trained = with_network_code(Bundle.load(folders.run), train)
    split = Dataset.load(project.derived(train.dataset, "split"))
    images = Shards(project.derived(train.dataset, "original"))
    is_quick_run = read_json(folders.run / "run.json")["params"]["recipe"] == "quick"
    packaged = package_weights(trained, split, images, settings, is_quick_run)

    packaged.bundle.save(folders.bundle)
    validation = {"val_map50": packaged.val_map50, "validation_sha256": split.in_split("val").digest()}
    write_json(folders.bundle / "validation.json", validation)
    write_json(folders.bundle / "variants.json", packaged.comparison.as_json())
    _log_summary(folders.name, packaged)


def _log_summary(name: str, packaged: PackagedModel) -> None:
    comparison = packaged.comparison
    logger.info("%s: %s (%s)", name, comparison.reference, "reference" if comparison.accepted else "served")
    for variant in comparison.refused:
        logger.info("%s: %s (refused)", name, variant)
    if comparison.accepted:
        logger.info("%s: %s (served)", name, comparison.accepted)

    checks = ImageChecks.from_files(packaged.bundle.files)
    if checks:
        logger.info("%s: checks on images: %s", name, format_list(checks.limits.reasons))
    points = packaged.bundle.operating_points
    for note in dict.fromkeys(points["alarm"].notes + points["review"].notes):
        logger.warning("%s: %s", name, note)
