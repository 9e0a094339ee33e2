"""The papers' tables, each as rows of changes to a model's `train` settings."""

import re
from collections.abc import Container
from itertools import product
from typing import Any

from threatscope.core.errors import UsageError, format_list

Changes = dict[str, Any]
Table = dict[str, Changes]


def _row(network: str, **switches: Any) -> Changes:
    """At the size of the model that the study starts from."""
    return {"network": network, "switches": switches}


def _sized(network: str, size: str) -> Changes:
    return _row(network) | {"size": size}


def _stock(*names: str) -> Table:
    return {name: _row(name) | {"size": None} for name in names}


def _gema_part(gelan: bool, attention: bool, inner: bool) -> tuple[str, Changes]:
    name = "-".join(word for word, on in (("gelan", gelan), ("attention", attention), ("inner", inner)) if on)
    return name or "yolov8", _row(
        "gema", gelan="backbone" if gelan else None, attention=attention, box_loss="inner-ciou" if inner else "ciou"
    )


_PLAIN = {"data": "split", "pixels": "original"}

# A table's name starts with its paper's, whose settings `recipe: paper` then gives to every row.
TABLES: dict[str, Table] = {
    "gema-ablation": dict(_gema_part(*parts) for parts in product((False, True), repeat=3)),
    "gema-baselines": _stock("yolov5s", "yolov8n", "yolov8s", "yolov9t", "yolov10n", "rtdetrl")
    | {"gema": _sized("gema", "n")},
    "lim-ablation": {"yolov8": _row("yolov8")}
    | {steps: _row("lim", lim_steps=steps) for steps in ("top-down", "both", "boundary")},
    "lim-baselines": {
        name: row
        for base in ("yolov5", "yolov8")
        for name, row in (
            (base, _row(base)),
            (f"{base}-lim", _row(base, lim="replace")),
            (f"{base}-lim-before", _row(base, lim="before")),
        )
    },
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
    "eod-baselines": _stock("yolov8m", "yolov9m", "yolov10m", "yolo11m") | {"eod": _sized("eod", "m")},
}


def grid(values: dict[str, list[Any]]) -> Table:
    """A row for each combination, named by its values."""
    return {
        "-".join(
            f"{key.rpartition('.')[2]}_{value}" if len(values) > 1 else str(value)
            for key, value in zip(values, row, strict=True)
        ): dict(zip(values, row, strict=True))
        for row in product(*values.values())
    }


def choose_table(name: str, model: str | None, vary: dict[str, list[Any]], models: Container[str]) -> tuple[Table, str]:
    """A study's rows, and the entry of params.yaml that they start from."""
    if (name in TABLES) == bool(vary) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
        raise UsageError(
            f"Name one of {format_list(TABLES)}; or give a plain name of your own, with --model and --vary."
        )
    if vary and model is None:
        raise UsageError("Say which entry of params.yaml the grid starts from, with --model.")
    paper = name.partition("-")[0]
    # LIM, like GEMA, is for X-ray baggage.
    return TABLES.get(name) or grid(vary), model or (paper if paper in models or paper != "lim" else "gema")
