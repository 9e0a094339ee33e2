"""Links to each model's pretrained weights, through which DVC retrains the model when those weights change."""

from collections.abc import Mapping
from pathlib import Path

from threatscope.config.backbones import HUB_FILES
from threatscope.config.paths import ProjectPaths
from threatscope.config.training import Train, model_in_folder
from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.links import write_link


def pretrained_weights_file(project: ProjectPaths, settings: Train) -> Path | None:
    """Return the user's file that a training may start from: that of `train.weights`, or else of `train.backbone`."""
    return weights_file(project, settings) or backbone_file(project, settings)


def backbone_file(project: ProjectPaths, settings: Train) -> Path | None:
    """Return the file that `train.backbone` names. Return None if it is unset or a name."""
    if not settings.backbone_path:
        return None
    if file := _find_file(project, settings.backbone_path):
        return file
    raise ThreatscopeError(
        f"train.backbone is the path {settings.backbone}, where there are no weights. Give a file, a folder with "
        f"{HUB_FILES[0]}, or timm's name alone, such as {settings.architecture.backbone}."
    )


def weights_file(project: ProjectPaths, settings: Train) -> Path | None:
    """Return the file that `train.weights` names. Return None if it is unset, a download or a registered version."""
    if not settings.weights:
        return None
    if file := _find_file(project, settings.weights):
        return file
    if settings.published_weights or settings.registered_weights:
        return None
    raise ThreatscopeError(
        f"train.weights is {settings.weights}, which does not exist. "
        "Give a file, a bundle's folder, NAME@champion, a name such as yolov8n.pt, or coco."
    )


def link_pretrained_weights(project: ProjectPaths, models: Mapping[str, Train]) -> None:
    """Write a link to each model's pretrained weights, and delete the links of models that are gone.

    DVC has no optional dependencies, so a model without such weights gets a placeholder file. So does one that starts
    from another of the `models`, until that is made.
    """
    folder = project.local / "weights"
    folder.mkdir(parents=True, exist_ok=True)
    for link in list(folder.iterdir()):
        if link.name not in models:
            link.unlink()
    for name, settings in models.items():
        if model_in_folder(settings.weights or "") in models.keys() - {name}:
            link_parent_model(project, name, settings)
        else:
            write_link(folder / name, pretrained_weights_file(project, settings))


def link_parent_model(project: ProjectPaths, name: str, settings: Train) -> None:
    """Link the weights of a model that starts from another model of the project, if those exist by now."""
    write_link(project.local / "weights" / name, _find_file(project, str(settings.weights)))


def _find_file(project: ProjectPaths, setting: str) -> Path | None:
    """Return the file at a path, or the weights in the folder there, which is a bundle or a model from Hugging Face."""
    path = project.main_root / Path(setting).expanduser()
    if model_in_folder(setting) and (project.root / setting).exists():  # A copy by `dvc exp` has its own models.
        path = project.root / setting
    return next(filter(Path.is_file, [path, *(path / name for name in HUB_FILES)]), None)
