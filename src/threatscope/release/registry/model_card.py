"""A version's model card, in the Markdown that MLflow shows."""

import re
from collections.abc import Mapping
from typing import Any

from threatscope.core.errors import format_list
from threatscope.release.registry.runs import RunRecord
from threatscope.runtime.bundle import Bundle

MOST_CHARACTERS = 5000  # Of a version's description.
_CUT = "\n\nThis card is cut short. All of it is in the artifact provenance/card.md.\n"
_UNCOMMITTED = " That commit does **not** hold this version's settings and data: they were not committed."


def _text(value: object) -> str:
    """Users' words stay words. Entities, because not every Markdown renderer honours a backslash before `<`."""
    return re.sub(r"[\\`*_{}\[\]<>&|!#~@:]", lambda found: f"&#{ord(found[0])};", " ".join(str(value).split()))


def _figure(value: float | None, interval: list[float] | None) -> str:
    if value is None:
        return "cannot be measured"
    return f"{value:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def model_card(
    record: RunRecord,
    bundle: Bundle,
    figures: Mapping[str, Any],
    *,
    trained_on: str,
    dataset: str,
    terms: str | None,
    commit_matches: bool | None,
) -> str:
    """`trained_on` describes the images that the model learnt from, and `dataset` the whole that they are part of."""
    manifest, donor = bundle.manifest, record.tags.get("donor_sha256")
    threats = [name for name in manifest.classes if name not in manifest.context]
    titles = {
        "map50": "mAP50",
        "map50_95": "mAP50-95",
        "pd": "Threats caught at alarm (Pd)",
        "pfa": "False alarms (Pfa)",
    }
    limits = [
        "The figures hold for images like the test images: the same scanners, people and kinds of object.",
        "It knows only the classes above. Anything else may be cleared.",
        *figures["notes"],
    ]
    lines = [
        f"Detects {_text(format_list(threats, 30))}, with {_text(record.params['network'])} at size "
        f"{manifest.network.size} on images of {manifest.preprocessing.image_size} px."
        + (f" It started from {_text(record.tags['donor'])}, bundle `{donor[:12]}`." if donor else ""),
        "\n### Data\n",
        f"Trained on {_text(trained_on)}.\n",
        f"The whole of {_text(record.params['dataset'])}: {_text(dataset)}.\n",
        f"Training data `{record.tags['data_sha256'][:12]}`, bundle `{bundle.sha256[:12]}`, "
        f"commit `{record.tags.get('mlflow.source.git.commit', 'none')[:12]}`."
        + (_UNCOMMITTED if commit_matches is False else ""),
        f"\n### Figures on {figures['images']:,} test images, with 95% intervals\n",
        *(f"- {title}: {_figure(figures[name], figures['intervals'][name])}" for name, title in titles.items()),
        "\n### Limits\n",
        *(f"- {_text(limit)}" for limit in limits),
        "\n### Terms\n",
        "The network is built on Ultralytics, under AGPL-3.0. "
        f"Data: {_text(terms) if terms else 'not stated in params.yaml.'}",
    ]
    return "\n".join(lines) + "\n"


def as_description(card: str) -> str:
    """The card, cut between two words if it is longer than MLflow allows."""
    if len(card) <= MOST_CHARACTERS:
        return card
    start = card[: MOST_CHARACTERS - len(_CUT)]
    return start.rpartition(" ")[0] + _CUT
