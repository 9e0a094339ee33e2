"""The papers' tables, each as rows of changes to a model's `train` settings."""

import logging
import re
from collections.abc import Container
from itertools import product
from typing import Any

from threatscope.config.networks import IMAGENET_BACKBONES
from threatscope.core.errors import UsageError, format_list

logger = logging.getLogger(__name__)

Changes = dict[str, Any]  # Values of `train` settings, by dotted key.
Table = dict[str, Changes]  # Each row's changes, by the row's name.


def _row(network: str, **switches: Any) -> Changes:
    """Return a row for a network, at the size of the model that the study starts from."""
    return {"network": network, "switches": switches}


def _sized(network: str, size: str) -> Changes:
    return _row(network) | {"size": size}


def _stock(*names: str) -> Table:
    """Return rows for unchanged networks, whose names say their sizes."""
    return {name: _row(name) | {"size": None} for name in names}


def _gema_ablation() -> Table:
    """Return a row for each combination of GEMA's three changes to YOLOv8."""
    table = {}
    for gelan, attention, inner in product((False, True), repeat=3):
        is_on = {"gelan": gelan, "attention": attention, "inner": inner}
        name = "-".join(part for part in is_on if is_on[part]) or "yolov8"
        box_loss = "inner-ciou" if inner else "ciou"
        table[name] = _row("gema", gelan="backbone" if gelan else None, attention=attention, box_loss=box_loss)
    return table


def _lim_baselines() -> Table:
    table = {}
    for network in ("yolov5", "yolov8"):
        table[network] = _row(network)
        table[f"{network}-lim"] = _row(network, lim="replace")
        table[f"{network}-lim-before"] = _row(network, lim="before")
    return table


def _plain_doam_and_lim(network: str, **settings: Any) -> Table:
    return {
        network: _row(network) | settings,
        f"{network}-doam": _row(network, doam=True) | settings,
        f"{network}-lim": _row(network, lim="replace") | settings,
    }


_PLAIN = {"data": "split", "pixels": "original"}  # No balancing, no bootstrap and no denoising.
_SSD = {"size": "m", "image_size": None}  # It has one size, and takes 300 px only.
_LIM_STEPS = ("top-down", "both", "boundary")

# A table's name starts with its paper's, whose settings `recipe: paper` then gives to every row.
TABLES: dict[str, Table] = {
    "gema-ablation": _gema_ablation(),
    "gema-baselines": _stock("yolov5s", "yolov8n", "yolov8s", "yolov9t", "yolov10n", "rtdetrl")
    | {"gema": _sized("gema", "n")},
    "lim-ablation": {"yolov8": _row("yolov8")} | {steps: _row("lim", lim_steps=steps) for steps in _LIM_STEPS},
    "lim-baselines": _lim_baselines(),
    "lim-detectors": _plain_doam_and_lim("ssd", **_SSD)
    | _plain_doam_and_lim("fcos", size="m")
    | _plain_doam_and_lim("yolov5", size="s"),
    "lim-fcos": _plain_doam_and_lim("fcos"),
    "lim-pyramids": {"ssd": _row("ssd") | _SSD}
    | {f"ssd-{name}": _row("ssd", pyramid=name) | _SSD for name in ("fpn", "panet")}
    | {"ssd-lim": _row("ssd", lim="replace") | _SSD},
    "lim-ssd-ablation": {"ssd": _row("ssd") | _SSD}
    | {steps: _row("ssd", lim="replace", lim_steps=steps) | _SSD for steps in _LIM_STEPS},
    "fer-ablation": {
        "bwfer": _row("fer") | {"data": "bootstrap", "pixels": "denoised"},
        "without-bootstrap": _row("fer") | {"data": "balance", "pixels": "denoised"},
        "without-balance-or-bootstrap": _row("fer") | {"data": "split", "pixels": "denoised"},
        "without-wiener": _row("fer") | {"data": "bootstrap", "pixels": "original"},
        "without-fer": _row("yolov8") | {"data": "bootstrap", "pixels": "denoised"},
        "yolov8": _row("yolov8") | _PLAIN,
    },
    "fer-baselines": {name: row | _PLAIN for name, row in _stock("yolov3-tiny", "yolov8n", "yolov8m").items()}
    | {f"{name}-wiener": row | _PLAIN | {"pixels": "denoised"} for name, row in _stock("yolov8n", "yolov8m").items()}
    | {"bwfer": _sized("fer", "m") | {"data": "bootstrap", "pixels": "denoised"}},
    "eod-heads": {f"head-{depth}": _row("eod", head_convs=depth) for depth in (3, 4, 5)},
    "eod-activations": {name: _row("eod", activation=name) for name in ("silu", "relu", "hardswish", "leaky-relu")},
    "eod-cases": {
        "all-cases": _row("eod") | {"only": {}},
        "normal-only": _row("eod") | {"only": {"difficulty": "normal"}},
    },
    "eod-sizes": {f"eod-{size}": _sized("eod", size) for size in "nsm"},
    "eod-baselines": _stock("yolov8m", "yolov9m", "yolov10m", "yolo11m")
    # EOD's settings are a YOLO's, and its paper's QAGA-Net failed to train.
    | {"qaga": _sized("qaga", "m") | {"paper": "qaga"}, "eod": _sized("eod", "m")},
}


def without_backbone(train: Changes, changes: Changes) -> Changes:
    """Return a model's `train` settings as a paper's table starts from them: on the networks' own backbones.

    The tables compare those very backbones. What the study's own `changes` set is kept, as it was asked for.
    """
    if not train.get("backbone") or "backbone" in changes:
        return train
    left_out = [key for key in ("backbone", "backbone_lr", "weights") if key in train and key not in changes]
    logger.warning(f"A paper's table trains the networks' own backbones, so it leaves out {format_list(left_out)}.")
    return {key: value for key, value in train.items() if key not in left_out}


def with_published_weights(table: Table) -> Table:
    """Return a paper's table in which each row starts from the weights that are published for its own network."""
    return {
        name: row | {"weights": "imagenet" if row["network"] in IMAGENET_BACKBONES else "coco"}
        for name, row in table.items()
    }


def grid(values: dict[str, list[Any]]) -> Table:
    """Return a table with a row for each combination of `values`. A row is named by its values."""
    table = {}
    for combination in product(*values.values()):
        row = dict(zip(values, combination, strict=True))
        if len(row) == 1:
            name = str(combination[0])
        else:
            name = "-".join(f"{key.rpartition('.')[2]}_{value}" for key, value in row.items())
        table[name] = row
    return table


def choose_table(name: str, model: str | None, vary: dict[str, list[Any]], models: Container[str]) -> tuple[Table, str]:
    """Return a study's table, a paper's or a grid over `vary`, and the model that its rows start from."""
    if (name in TABLES) == bool(vary) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
        raise UsageError(
            f"Name one of {format_list(TABLES)}; or give a plain name of your own, with --model and --vary."
        )
    if vary and model is None:
        raise UsageError("Say which entry of params.yaml the grid starts from, with --model.")
    paper = name.partition("-")[0]
    if paper == "lim" and paper not in models:
        paper = "gema"  # LIM, like GEMA, is for X-ray baggage.
    return TABLES.get(name) or grid(vary), model or paper
