"""Links to each model's pretrained weights, through which DVC retrains the model when those weights change."""

from collections.abc import Mapping
from pathlib import Path

from threatscope.config.paths import ProjectPaths
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.links import write_link


def pretrained_weights_file(project: ProjectPaths, settings: Train) -> Path | None:
    """Return the file that `train.weights` names. Return None if it is unset, a download or a registered version."""
    if not settings.weights:
        return None
    path = project.main_root / Path(settings.weights).expanduser()
    if path.is_dir():
        path = path / "model.safetensors"
    if path.is_file():
        return path
    if settings.published_weights or settings.registered_weights:
        return None
    raise ThreatscopeError(
        f"train.weights is {settings.weights}, which does not exist. "
        "Give a file, a bundle's folder, NAME@champion, a name such as yolov8n.pt, or coco."
    )


def link_pretrained_weights(project: ProjectPaths, models: Mapping[str, Train]) -> None:
    """Write a link to each model's pretrained weights, and delete the links of models that are gone.

    DVC has no optional dependencies, so a model without such weights gets a placeholder file.
    """
    folder = project.local / "weights"
    folder.mkdir(parents=True, exist_ok=True)
    for link in list(folder.iterdir()):
        if link.name not in models:
            link.unlink()
    for name, settings in models.items():
        write_link(folder / name, pretrained_weights_file(project, settings))
