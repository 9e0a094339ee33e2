"""A version's model card, in the Markdown that MLflow shows."""

import re
from collections.abc import Mapping
from typing import Any

from threatscope.inference.bundle import Bundle
from threatscope.registry.runs import RunRecord


def _text(value: object) -> str:
    """Users' words stay words. Entities, because not every Markdown renderer honours a backslash before `<`."""
    return re.sub(r"[\\`*_{}\[\]<>&|!#~@:]", lambda found: f"&#{ord(found[0])};", " ".join(str(value).split()))


def _figure(value: float | None, interval: list[float] | None) -> str:
    if value is None:
        return "cannot be measured"
    return f"{value:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def model_card(record: RunRecord, bundle: Bundle, figures: Mapping[str, Any], data: str, terms: str | None) -> str:
    manifest, donor = bundle.manifest, record.tags.get("donor_sha256")
    threats = [name for name in manifest.classes if name not in manifest.context]
    titles = {
        "map50": "mAP50",
        "map50_95": "mAP50-95",
        "pd": "Threats caught at alarm (Pd)",
        "pfa": "False alarms (Pfa)",
    }
    limits = [
        *figures["notes"],
        "The figures hold for images like the test images: the same scanners, people and kinds of object.",
        "It knows only the classes above. Anything else may be cleared.",
    ]
    lines = [
        f"Detects {_text(', '.join(threats))}, with {_text(record.params['network'])} at size {manifest.network.size} "
        f"on images of {manifest.preprocessing.image_size} px."
        + (f" It started from {_text(record.tags['donor'])}, bundle `{donor[:12]}`." if donor else ""),
        "\n### Data\n",
        f"{_text(record.params['dataset'])}: {_text(data)}.\n",
        f"Training data `{record.tags['data_sha256'][:12]}`, bundle `{bundle.sha256[:12]}`, "
        f"commit `{record.tags.get('mlflow.source.git.commit', 'none')[:12]}`.",
        "\n### Terms\n",
        f"Data: {_text(terms) if terms else 'not stated in params.yaml.'} The network is built on Ultralytics, "
        "under AGPL-3.0.",
        f"\n### Figures on {figures['images']:,} test images, with 95% intervals\n",
        *(f"- {title}: {_figure(figures[name], figures['intervals'][name])}" for name, title in titles.items()),
        "\n### Limits\n",
        *(f"- {_text(limit)}" for limit in limits),
    ]
    return "\n".join(lines) + "\n"
