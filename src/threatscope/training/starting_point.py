"""Settles which weights a training starts from, and what its record says of them."""

import hashlib
import logging
from pathlib import Path
from typing import NamedTuple

from threatscope.config.backbones import HUB_FILES, timm_architecture
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.core.pretrained_source import PretrainedSource
from threatscope.models.backbone_check import check_backbone_exports
from threatscope.models.pretrained import manifest_beside
from threatscope.models.publications import find_publication
from threatscope.models.timm_models import tagged_name
from threatscope.training.downloads import download_weights

logger = logging.getLogger(__name__)

UNKNOWN_LICENCE = "unknown, because the project supplied the file"


class StartingPoint(NamedTuple):
    """What a training starts from."""

    # Their `backbone` is timm's name with its tag. Beside it, `weights` is set only if it is a whole detector's.
    settings: Train
    file: Path | None  # None for random weights.
    source: PretrainedSource | None


def find_starting_point(settings: Train, weights_file: Path | None, backbone_file: Path | None) -> StartingPoint:
    """Choose between the files of `train.weights` and `train.backbone`, or else download what the settings name.

    `weights_file` is None for a champion that does not exist yet. A backbone that cannot be served is refused.
    """
    parent = manifest_beside(weights_file) if weights_file else None
    if name := settings.architecture.backbone:
        if settings.backbone_path and weights_file and not parent:
            raise ThreatscopeError(f"train.backbone and train.weights both name a file. Write backbone: {name}.")
        if parent:
            settings = settings.model_copy(update={"backbone": _continued_backbone(name, parent.network.backbone)})
        else:
            settings = settings.model_copy(update={"backbone": tagged_name(name), "weights": None})
            check_backbone_exports(name)

    if parent:
        return StartingPoint(settings, weights_file, parent.pretrained)
    if file := weights_file or backbone_file:
        file_name = f"{file.parent.name}/{file.name}" if file.name in HUB_FILES else file.name
        return StartingPoint(settings, file, _source(file, file_name, UNKNOWN_LICENCE))
    if settings.published_weights:
        publication = find_publication(settings.published_weights, settings.architecture)
        file = download_weights(settings.published_weights, settings.architecture)
        return StartingPoint(settings, file, _source(file, publication.name, publication.licence))
    return StartingPoint(settings, None, None)


def _continued_backbone(name: str, parent_name: str | None) -> str:
    """Return the name of the backbone that continues a parent model's. The weights are the parent's, so the tag is."""
    if not parent_name or timm_architecture(parent_name) != timm_architecture(name):
        return name  # Loading the weights refuses this.
    if name not in (parent_name, timm_architecture(parent_name)):
        logger.warning(f"train.weights continues a model on {parent_name}, so the weights of {name} are not used.")
    return parent_name


def _source(file: Path, name: str, licence: str) -> PretrainedSource:
    with file.open("rb") as stream:
        return PretrainedSource(name=name, sha256=hashlib.file_digest(stream, "sha256").hexdigest(), licence=licence)
