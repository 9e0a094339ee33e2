"""Renders the gate's verdict as HTML, and puts it at the top of a bundle's report."""

from collections.abc import Callable, Mapping
from typing import Any

from markupsafe import Markup

from threatscope.core.arrays import Pixels
from threatscope.core.pages import render
from threatscope.evaluation.bounded_metrics import METRIC_TITLES
from threatscope.evaluation.metrics import Metrics
from threatscope.evaluation.model_report import VerdictSections, model_report
from threatscope.evaluation.result import EvaluationResult
from threatscope.release.gate.result import GateResult
from threatscope.release.gate.wording import format_change, format_metric
from threatscope.runtime.bundle import Bundle

ANSWERS = {
    "pass": "Yes: it passed the gate",
    "fail": "No: it failed the gate",
    "inconclusive": "Not on this evidence: the verdict is inconclusive",
}


def bundle_report(
    title: str,
    bundle: Bundle,
    dataset: str,
    evaluation: EvaluationResult,
    figures: Metrics,
    *,
    judgement: GateResult | None = None,
    pixels_of: Callable[[str], Pixels] | None = None,
    blur: bool = True,
) -> str:
    """Return a bundle's HTML report. `title` is the model's name, or its version (`gema/3`) once it has one.

    `evaluation` is of the bundle on the test split of `dataset`, and `figures` is `compute_metrics` of it. With a
    `judgement`, which must be of the same evaluation, the page opens with the verdict, the checks and the comparison.
    `pixels_of` decodes an image by its hash. Without it, the page names its cases and holds no pixels.
    """
    manifest = bundle.manifest
    preprocessing = manifest.preprocessing
    model_input = f"{preprocessing.image_size} px"
    if preprocessing.wiener:
        model_input += f", after a Wiener filter of {preprocessing.wiener} px"
    facts = {
        "Bundle": bundle.sha256,
        "Test set": f"{dataset}, {evaluation.truth.digest()}",
        "Network": ", ".join(f"{key} {value}" for key, value in manifest.network.model_dump().items() if value),
        "Variant": str(manifest.variant),
        "Input": model_input,
    }
    verdict = verdict_sections(judgement) if judgement else None
    return model_report(title, evaluation, figures, facts, pixels_of, blur, verdict)


def verdict_sections(judgement: GateResult) -> VerdictSections:
    """Return the verdict and its grounds as HTML, for any page that extends `pages.html`.

    A result that was read back from the audit log is enough: no predictions are needed.
    """
    values = {
        "judgement": judgement,
        "answer": ANSWERS[judgement.verdict],
        "criteria": _flatten_settings(judgement.criteria, "gate"),
        "titles": {metric: title.replace("share", "Share") for metric, title in METRIC_TITLES.items()},
        "format_metric": format_metric,
        "format_change": format_change,
    }
    return VerdictSections(
        answer=Markup(render(__file__, section="answer", **values)),
        grounds=Markup(render(__file__, section="grounds", **values)),
    )


def _flatten_settings(settings: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the settings that have a value, by names such as `gate.floors.pd`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= _flatten_settings(value, f"{prefix}.{key}")
        elif value is not None:
            flat[f"{prefix}.{key}"] = value
    return flat
