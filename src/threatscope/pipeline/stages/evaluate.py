"""The `evaluate` stage scores a bundle on the test split, through the `Detector` that users call."""

import logging
from collections.abc import Mapping
from typing import Any

from threatscope.config.evaluation import Evaluate
from threatscope.config.params import Params
from threatscope.config.paths import ModelFolders, ProjectPaths
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, write_atomically, write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation import curves
from threatscope.evaluation.metrics import compute_metrics
from threatscope.evaluation.scoring import evaluate_model
from threatscope.evaluation.throughput import Throughput, measure_throughput
from threatscope.evaluation.user_metrics import measure_user_metrics, user_metric_figures
from threatscope.release.gate.report import bundle_report
from threatscope.runtime.detector import Detector

logger = logging.getLogger(__name__)

SETTINGS = (Evaluate, Train)


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Evaluate the bundle of the model `name`."""
    model = params.model(name)
    write_evaluation(project, project.model(name), model.train.dataset, model.evaluate)


def write_evaluation(project: ProjectPaths, folders: ModelFolders, dataset: str, settings: Evaluate) -> Throughput:
    """Score the bundle in `folders` on the test split of `dataset`, and write its metrics, curves and reports.

    Returns the throughput that the reports state.
    """
    detector = Detector.load(folders.bundle)
    original = Shards(project.derived(dataset, "original"))
    test = Dataset.load(project.derived(dataset, "split")).in_split("test")
    evaluation = evaluate_model(detector, test, original)
    user_metrics = measure_user_metrics(evaluation, settings)
    if errors := [metric.error for metric in user_metrics if metric.error]:
        raise ThreatscopeError("\n".join(errors))
    figures = compute_metrics(evaluation, detector.bundle.operating_points, settings)
    figures |= user_metric_figures(user_metrics)
    write_json(folders.report / "metrics.json", figures)
    write_json(folders.report / "pr.json", curves.precision_recall(evaluation))
    write_json(folders.report / "roc.json", curves.roc(evaluation))
    write_json(folders.report / "training.json", read_json(folders.run / "history.json"))

    # Only the pages get the timing, because metrics.json must be the same on every run.
    (throughput,) = measure_throughput([detector], test, original)
    page_figures = figures | {"throughput": throughput}
    for name, pixels_of in (("report.html", original.pixels), ("report-without-pixels.html", None)):
        page = bundle_report(
            folders.name, detector.bundle, dataset, evaluation, page_figures, pixels_of=pixels_of, blur=settings.blur
        )
        write_atomically(folders.report / name, page.encode())
    logger.info(f"{folders.name}: {_describe_figures(figures)}")
    return throughput


def _describe_figures(figures: Mapping[str, Any]) -> str:
    pfa = "not measurable" if figures["pfa"] is None else f"{figures['pfa']:.1%}"
    kind = "synthetic test images" if figures["synthetic"] else "test images"
    return f"mAP50 {figures['map50']:.3f}, Pd {figures['pd']:.1%}, Pfa {pfa}, on {figures['images']:,} {kind}"
