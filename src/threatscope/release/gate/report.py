"""A bundle's report, and the part of it that answers "may this go into service?"."""

from collections.abc import Callable, Mapping
from typing import Any

from markupsafe import Markup

from threatscope.core.arrays import Pixels
from threatscope.core.pages import render
from threatscope.evaluation.bounded_metrics import METRIC_TITLES
from threatscope.evaluation.metrics import Metrics
from threatscope.evaluation.model_report import VerdictSections, model_report
from threatscope.evaluation.result import EvaluationResult
from threatscope.release.gate.limit_checks import shown, shown_change
from threatscope.release.gate.result import GateResult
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
    """The whole page. `title` is the model's name, or its version (`gema/3`) once it has one.

    `evidence` is the bundle's on the test split of `dataset`, and `figures` is `metrics.measure` of it. With a
    `judgement`, which must be of the same evidence, the page opens with the verdict, the checks and the comparison.
    `pixels_of` decodes an image by its hash. Without it, the page names its cases and holds no pixels.
    """
    manifest = bundle.manifest
    steps = manifest.preprocessing
    facts = {
        "Bundle": bundle.sha256,
        "Test set": f"{dataset}, {evaluation.truth.digest()}",
        "Network": ", ".join(f"{key} {value}" for key, value in manifest.network.model_dump().items() if value),
        "Variant": str(manifest.variant),
        "Input": f"{steps.image_size} px" + (f", after a Wiener filter of {steps.wiener} px" if steps.wiener else ""),
    }
    verdict = verdict_sections(judgement) if judgement else None
    return model_report(title, evaluation, figures, facts, pixels_of, blur, verdict)


def gate_result_html(judgement: GateResult) -> Markup:
    """The verdict, the checks and the comparison, as a part of any page that extends `pages.html`.

    It needs no evidence, so a stored judgement is enough.
    """
    return Markup().join(verdict_sections(judgement))


def verdict_sections(judgement: GateResult) -> VerdictSections:
    values = {
        "judgement": judgement,
        "answer": ANSWERS[judgement.verdict],
        "criteria": _flattened(judgement.criteria, "gate"),
        "titles": {metric: title.replace("share", "Share") for metric, title in METRIC_TITLES.items()},
        "shown": shown,
        "shown_change": shown_change,
    }
    return VerdictSections(*(Markup(render(__file__, section=name, **values)) for name in VerdictSections._fields))


def _flattened(settings: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The settings that have a value, by names such as `gate.floors.pd`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}.{key}")
        elif value is not None:
            flat[f"{prefix}.{key}"] = value
    return flat
