"""The best start that we know for each kind of image, and the entry of params.yaml that trains it."""

from itertools import count
from typing import Any

from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.config.training import Kind, Train

# Each value holds `train` settings. docs/training.md shows this table, and a test keeps the two alike.
BEST_START: dict[Kind, dict[str, Any]] = {
    "xray": {"network": "yolov8", "size": "n", "backbone": "convnext_atto.d2_in1k"},
    "body": {"network": "yolov8", "size": "n", "backbone": "convnext_atto.d2_in1k"},
    "photos": {"network": "yolov8", "size": "n", "backbone": "convnext_pico.d1_in1k", "image_size": 320},
}

# What a new entry takes from the dataset's first model. The other `train` settings belong to that model's network.
_SHARED_TRAIN_SETTINGS = ("epochs", "steps", "minutes", "only", "seed", "devices")
_SHARED_SECTIONS = ("package", "evaluate", "gate")
_MAX_NAME_STEM = 90  # Characters. With its ending, the name must stay within the limit for names.


def best_train_settings(params: Params, dataset: str, kind: Kind) -> dict[str, Any]:
    """Return the `train` section of the best start for `dataset`, without a budget."""
    settings = {"dataset": dataset, "data": "split", "pixels": "original", "kind": kind}
    settings |= BEST_START[kind] | {"recipe": "tuned"}
    if not params.datasets[dataset].denoise.wiener:
        settings["pixels"] = "original"
    return settings


def is_same_start(train: Train, best: Train) -> bool:
    """Say whether a model trains the network of `best` with its recipe, so that a second entry would add nothing."""
    has_weights = best.weights in (None, train.weights)
    return has_weights and (train.architecture, train.recipe) == (best.architecture, best.recipe)


def new_entry(train: dict[str, Any], neighbour: dict[str, Any] | None) -> dict[str, Any]:
    """Return a model's entry with this `train` section, and with the budgets and the gate of the entry `neighbour`."""
    neighbour = neighbour or {"train": {}}
    shared = {key: value for key in _SHARED_TRAIN_SETTINGS if (value := neighbour["train"].get(key)) is not None}
    sections = {name: neighbour.get(name, {}) for name in _SHARED_SECTIONS}
    return {"train": train | {"minutes": train.get("minutes")} | shared, **sections}


def free_name(project: ProjectPaths, params: Params, dataset: str) -> str:
    """Return `DATASET-best`, with a number if a model has that name, or had it and has left a record."""
    recorded = [path.name for folder in (project.releases, project.machine_releases) for path in folder.glob("*")]
    taken = {name.casefold() for name in [*params.models, *recorded]}  # Some file systems ignore case.
    stem = f"{dataset[:_MAX_NAME_STEM]}-best"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name.casefold() not in taken)
