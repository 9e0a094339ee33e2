"""A bundle's report, and the part of it that answers "may this go into service?"."""

from collections.abc import Callable

from markupsafe import Markup

from threatscope.evaluation.evidence import Evidence
from threatscope.evaluation.metrics import Figures
from threatscope.evaluation.model_report import model_report
from threatscope.inference.bundle import Bundle
from threatscope.io.images import Pixels
from threatscope.pages import render
from threatscope.release.judgement import Judgement


def bundle_report(
    title: str,
    bundle: Bundle,
    dataset: str,
    evidence: Evidence,
    figures: Figures,
    *,
    judgement: Judgement | None = None,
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
        "Test set": f"{dataset}, {evidence.truth.digest()}",
        "Network": ", ".join(f"{key} {value}" for key, value in manifest.network.model_dump().items() if value),
        "Variant": str(manifest.variant),
        "Input": f"{steps.image_size} px" + (f", after a Wiener filter of {steps.wiener} px" if steps.wiener else ""),
    }
    verdict = judgement_html(judgement) if judgement else None
    return model_report(title, evidence, figures, facts, pixels_of, blur, verdict)


def judgement_html(judgement: Judgement) -> Markup:
    """The verdict, the checks and the comparison, as a part of any page that extends `pages.html`.

    It needs no evidence, so a stored judgement is enough.
    """
    return Markup(render(__file__, judgement=judgement))
