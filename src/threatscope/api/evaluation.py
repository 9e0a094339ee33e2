"""Scores and compares models. `evaluate` needs no project."""

import base64
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import polars as pl

from threatscope.api.options import ReadOptions, Source, Split, ingest_settings
from threatscope.config.evaluation import Evaluate
from threatscope.core.display import Block, Displayable, Table
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation import curves
from threatscope.evaluation.bounded_metrics import METRIC_TITLES
from threatscope.evaluation.external_dataset import evaluate_folder
from threatscope.evaluation.metrics import compute_metrics
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.scoring import evaluate_model
from threatscope.evaluation.throughput import format_rate
from threatscope.evaluation.user_metrics import measure_user_metrics, user_metric_figures
from threatscope.release.lineage.training_data import load_seen_images
from threatscope.runtime.detector import Detector

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Model = str | os.PathLike[str] | Detector  # NAME (its champion), NAME@ALIAS, NAME/VERSION, or a bundle's folder.

EXAMPLES_OF_A_CATCH = 10
_SIDES = ("first", "second")
_PLOTTED_METRICS = {"map50": "Test mAP50", "pd": "Pd at alarm"}


@dataclass(frozen=True, repr=False)
class Evaluation(Displayable):
    """One model's figures on one labelled dataset, at the model's own thresholds."""

    figures: dict[str, Any]  # As in metrics.json, which docs/evaluation.md describes.
    _result: EvaluationResult
    _unit: str | None  # The column whose images get one decision.

    @property
    def map50(self) -> float:
        """The mean average precision at an IoU of 0.5."""
        return self.figures["map50"]

    @property
    def pd(self) -> float:
        """The share of threats that are caught at the alarm threshold."""
        return self.figures["pd"]

    @property
    def pfa(self) -> float | None:
        """The share of clean images, or units, that raise an alarm. It is None if the dataset has no clean one."""
        return self.figures["pfa"]

    @property
    def predictions(self) -> pl.DataFrame:
        """One row for each box down to a score of 0.001: its `image`, `class`, `score` and corners in pixels."""
        return self._result.predictions

    @property
    def decisions(self) -> pl.DataFrame:
        """One row for each `image`: whether it `has_threat`, its `decision`, its `unit`, and that `unit_decision`."""
        return self._result.decisions

    @property
    def roc(self) -> pl.DataFrame:
        """`pd`, `pfa` and `false_boxes_per_image` for each `threshold`, from the highest threshold to the lowest."""
        return pl.DataFrame(curves.roc(self._result))

    @property
    def precision_recall(self) -> pl.DataFrame:
        """The classes' mean `precision` at each `recall` of 0, 0.01, ... 1, at an IoU of 0.5."""
        return pl.DataFrame(curves.precision_recall(self._result))

    def plot(self) -> "Figure":
        """Draw the ROC curve and the precision-recall curve as a Matplotlib figure."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 3.5), layout="constrained")
        roc_axes, precision_axes = figure.subplots(1, 2)
        if self.pfa is None:
            column, label = "false_boxes_per_image", "False boxes per image"
        else:
            column, label = "pfa", "Pfa"
        roc = self.roc
        roc_axes.plot(roc[column], roc["pd"])
        roc_axes.set(xlabel=label, ylabel="Pd", xlim=(0, 1), ylim=(0, 1.02))
        precision_recall = self.precision_recall
        precision_axes.plot(precision_recall["recall"], precision_recall["precision"])
        precision_axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
        return figure

    def as_json(self) -> dict[str, Any]:
        return self.figures

    def blocks(self) -> list[Block]:
        figures = self.figures
        rows = [
            ["mAP50", figures["map50"], figures["intervals"]["map50"], None],
            ["mAP50-95", figures["map50_95"], figures["intervals"]["map50_95"], None],
        ]
        for decision in figures["decisions"]:
            for key, title in self._rate_titles().items():
                rate = decision[key]
                counts = f"{rate['count']:,} of {rate['of']:,}"
                rows.append([f"{title} at {decision['decision']}", rate["value"], rate["interval"], counts])
        for metric in figures.get("custom_details", []):
            rows.append([metric["name"], metric["value"], metric["interval"], metric["error"]])
        parts = [
            [part["name"], part["pd"]["of"], part["map50"], part["pd"]["value"], part.get("pfa", {}).get("value")]
            for part in figures["classes"] + figures["slices"]
        ]
        images = "synthetic images" if figures["synthetic"] else "images"
        return [
            Table([f"On {figures['images']:,} {images}", "Value", "95% interval", "Count"], rows),
            "",
            Table(["Class or slice", "Threats", "mAP50", "Pd", "Pfa"], parts),
            "",
            *figures["notes"],
        ]

    def _rate_titles(self) -> dict[str, str]:
        if self._result.unit_noun == "images":
            return {"pd": "Pd", "pfa": "Pfa"}
        unit = self._unit or "bag"  # DICOS images are in units without any setting.
        return {"pd": "Pd", "pd_units": f"Pd by {unit}", "pfa": f"Pfa by {unit}", "pfa_images": "Pfa by image"}

    def _picture_uri(self) -> str:
        return _png_uri(self.plot())


def evaluate(
    model: Model,
    source: Source,
    *,
    split: Split | None = None,
    set_aside: Sequence[str] = (),
    prevalence: float = 0.01,
    resamples: int = 1000,
    **options: Unpack[ReadOptions],
) -> Evaluation:
    """Score a model, at its own thresholds, on any labelled dataset.

    `split` picks one of the splits that came with the dataset. `set_aside` names the rules whose images are left out.
    `prevalence` is the share of images with a threat in service, and `resamples` is the size of the bootstrap.
    """
    ingest = ingest_settings(options)
    settings = evaluation_settings(prevalence=prevalence, resamples=resamples)
    detector = model if isinstance(model, Detector) else Detector.load(model)
    seen_images = load_seen_images(detector.version, detector.bundle, detector.project)
    figures, result = evaluate_folder(detector, os.fspath(source), ingest, settings, split, set_aside, seen_images)
    return Evaluation(figures, result, ingest.get("unit"))


def evaluate_on_test_split(
    detector: Detector, dataset: Dataset, shards: Shards, settings: Evaluate, unit: str | None
) -> Evaluation:
    """Score `detector` on the test split of a project's dataset, as the `evaluate` stage does."""
    result = evaluate_model(detector, dataset.in_split("test"), shards)
    figures = compute_metrics(result, detector.bundle.operating_points, settings)
    return Evaluation(figures | user_metric_figures(measure_user_metrics(result, settings)), result, unit)


def name_of_model(model: Model) -> str:
    """Return what the caller called a model."""
    return model.version if isinstance(model, Detector) else os.fspath(model)


def evaluation_settings(**values: float) -> Evaluate:
    """Return a call's arguments as `evaluate` settings. Raise UsageError if one is out of range."""
    try:
        return Evaluate.parse(values, "Options")
    except ThreatscopeError as error:
        raise UsageError(str(error)) from None


@dataclass(frozen=True, repr=False)
class ModelComparison(Displayable):
    """Two models on the same test images."""

    figures: dict[str, Any]  # As `threatscope compare --json` prints them.

    @property
    def better(self) -> str | None:
        """The name of the model with a significantly higher mAP50, or None if neither has one."""
        side = self.figures["better"]
        return self.figures[side] if side else None

    @property
    def differences(self) -> pl.DataFrame:
        """One row for each figure: both models' values, the second less the first, and that change's 95% interval."""
        return pl.DataFrame(self.figures["differences"], strict=False)

    @property
    def throughput(self) -> pl.DataFrame:
        """One row for each `model`: its `images_per_second`, and the `variant` and `hardware` that this holds for."""
        return pl.DataFrame([{"model": self.figures[side], **self.figures["throughput"][side]} for side in _SIDES])

    def plot(self) -> "Figure":
        """Draw both models' mAP50, and their Pd at `alarm`, against images a second, as a Matplotlib figure."""
        from matplotlib.figure import Figure

        from threatscope.evaluation.throughput_plot import Accuracy, ModelPoint, plot_accuracy_against_throughput

        figures = self.figures
        overall = {change["metric"]: change for change in figures["differences"] if change["scope"] == "overall"}
        points = []
        hardware = []
        for side in _SIDES:
            speed = figures["throughput"][side]
            accuracies = {label: Accuracy(overall[metric][side]) for metric, label in _PLOTTED_METRICS.items()}
            points.append(ModelPoint(f"{figures[side]} ({speed['variant']})", speed["images_per_second"], accuracies))
            hardware.append(f"{speed['variant']} on {speed['hardware']}")

        figure = Figure(figsize=(10, 4), layout="constrained")
        title = "\n".join([self._describe_test_set(), *dict.fromkeys(hardware)])
        plot_accuracy_against_throughput(figure, title, points)
        # Each model's own error bar would hide a difference that the paired interval shows.
        for axes, metric in zip(figure.axes, _PLOTTED_METRICS, strict=True):
            low, high = overall[metric]["interval"]
            change = f"Change {overall[metric]['difference']:+.3f} (95%: {low:+.3f} to {high:+.3f})"
            axes.set_title(change, fontsize="small")
            axes.set_ylim(-0.02, 1.02)
        return figure

    def as_json(self) -> dict[str, Any]:
        return self.figures

    def blocks(self) -> list[Block]:
        figures = self.figures
        verdict = f"{self.better} has the higher mAP50" if self.better else "Neither has a significantly higher mAP50"
        columns = ("first", "second", "difference", "interval", "threats")
        rows = [
            [f"{METRIC_TITLES[change['metric']]} {change['name']}", *(change[column] for column in columns)]
            for change in figures["differences"]
        ]
        blocks: list[Block] = [
            f"{verdict}, on {self._describe_test_set()}.",
            "",
            Table(["", figures["first"], figures["second"], "Change", "95% interval", "Threats"], rows),
            "",
            self._throughput_table(),
        ]
        for side in _SIDES:
            threats = figures[f"only_{side}_catches"]
            blocks += ["", f"Threats that only {figures[side]} catches: {len(threats):,}"]
            blocks += [f"  {threat['class']} in {threat['image']}" for threat in threats[:EXAMPLES_OF_A_CATCH]]
        return blocks + figures["notes"]

    def _describe_test_set(self) -> str:
        images = "synthetic test images" if self.figures["synthetic"] else "test images"
        return f"{self.figures['images']:,} {images} of {self.figures['dataset']}"

    def _throughput_table(self) -> Table:
        rows = [
            [speed["model"], format_rate(speed["images_per_second"]), speed["variant"], speed["hardware"]]
            for speed in self.throughput.rows(named=True)
        ]
        return Table(["", "Images a second", "Variant", "Timed on"], rows)

    def _picture_uri(self) -> str:
        return _png_uri(self.plot())


def _png_uri(figure: "Figure") -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
