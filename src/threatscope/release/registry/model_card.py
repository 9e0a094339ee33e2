"""Writes a version's model card, in the Markdown that MLflow shows: what it detects, its data, figures and limits."""

import re
from collections.abc import Mapping
from typing import Any

from threatscope.core.errors import format_list
from threatscope.release.lineage.teachers import (
    MODEL_LABELLED_TAG,
    TEACHER_SHA256_TAG,
    TEACHER_SYNTHETIC_TAG,
    TEACHER_TAG,
    UNLABELLED_IMAGES_TAG,
    UNLABELLED_SHA256_TAG,
    UNLABELLED_TAG,
    UNLISTED_TAG,
)
from threatscope.release.registry.runs import RunRecord
from threatscope.release.version_files import short_hash
from threatscope.runtime.bundle import Bundle

MAX_DESCRIPTION_CHARACTERS = 5000  # What MLflow allows a version.
_MAX_LISTED_THREATS = 30
_CUT_NOTICE = "\n\nThis card is cut short. All of it is in the artifact provenance/card.md.\n"
_METRIC_TITLES = {
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "pd": "Threats caught at alarm (Pd)",
    "pfa": "False alarms (Pfa)",
}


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
    """Return the card of the bundle that the training in `record` led to. `figures` is its metrics.json.

    `trained_on` describes the images that the model learnt from, `dataset` the whole that they are part of, and
    `terms` the data's terms of use. `commit_matches` says whether the training's commit holds its settings and data.
    """
    limits = [
        "The figures hold for images like the test images: the same scanners, people and kinds of object.",
        "It knows only the classes above. Anything else may be cleared.",
        *figures["notes"],
    ]
    data_terms = _escape(terms) if terms else "not stated in params.yaml."
    lines = [
        _summary(record, bundle),
        "\n### Data\n",
        f"Trained on {_escape(trained_on)}.\n",
        *_teaching(record.tags),
        f"The whole of {_escape(record.params['dataset'])}: {_escape(dataset)}.\n",
        _hashes(record, bundle, commit_matches),
        f"\n### Figures on {figures['images']:,} test images, with 95% intervals\n",
        *(f"- {title}: {_format_metric(figures, name)}" for name, title in _METRIC_TITLES.items()),
        "\n### Limits\n",
        *(f"- {_escape(limit)}" for limit in limits),
        "\n### Terms\n",
        f"{bundle.manifest.network.origin} Data: {data_terms}",
    ]
    if pretrained := bundle.manifest.pretrained:
        lines.append(f"\n{_escape(pretrained.description)}")
    return "\n".join(lines) + "\n"


def fit_description(card: str) -> str:
    """Return the card as a version's description: cut between two words, if it is longer than MLflow allows."""
    if len(card) <= MAX_DESCRIPTION_CHARACTERS:
        return card
    start = card[: MAX_DESCRIPTION_CHARACTERS - len(_CUT_NOTICE)]
    return start.rpartition(" ")[0] + _CUT_NOTICE


def _summary(record: RunRecord, bundle: Bundle) -> str:
    manifest = bundle.manifest
    threats = [name for name in manifest.classes if name not in manifest.context]
    size = f"at size {_escape(manifest.network.size)} " if manifest.network.size else ""
    summary = (
        f"Detects {_escape(format_list(threats, _MAX_LISTED_THREATS))}, with {_escape(record.params['network'])} "
        f"{size}on images of {manifest.preprocessing.image_size} px."
    )
    if parent_sha256 := record.tags.get("donor_sha256"):
        summary += f" It started from {_escape(record.tags['donor'])}, bundle `{short_hash(parent_sha256)}`."
    return summary


def _teaching(tags: Mapping[str, str]) -> list[str]:
    """Return a paragraph on the teacher and one on the unlabelled images, for a model that had them."""
    paragraphs = []
    if TEACHER_SHA256_TAG in tags:
        text = f"Its teacher was {_escape(tags[TEACHER_TAG])}, bundle `{short_hash(tags[TEACHER_SHA256_TAG])}`."
        if tags[TEACHER_SYNTHETIC_TAG] == "true":
            text += " That teacher was trained on **synthetic** images."
        paragraphs.append(f"{text}\n")
    if tags.get(MODEL_LABELLED_TAG) == "0":
        paragraphs.append(f"It learnt from none of the unlabelled images in {_escape(tags[UNLABELLED_TAG])}.\n")
    elif UNLABELLED_IMAGES_TAG in tags:
        paragraphs.append(
            f"It also learnt from {int(tags[MODEL_LABELLED_TAG]):,} model-labelled images, out of "
            f"{int(tags[UNLABELLED_IMAGES_TAG]):,} that were taken from "
            f"{_escape(tags[UNLABELLED_TAG])}, data `{short_hash(tags[UNLABELLED_SHA256_TAG])}`. "
            "No person checked those labels.\n"
        )
    if unknown := tags.get(UNLISTED_TAG):
        paragraphs.append(f"The images that {_escape(unknown)} had seen are not known, and may include test images.\n")
    return paragraphs


def _hashes(record: RunRecord, bundle: Bundle, commit_matches: bool | None) -> str:
    commit = record.tags.get("mlflow.source.git.commit", "none")
    text = (
        f"Training data `{short_hash(record.tags['data_sha256'])}`, bundle `{short_hash(bundle.sha256)}`, "
        f"commit `{short_hash(commit)}`."
    )
    if commit_matches is False:
        text += " That commit does **not** hold this version's settings and data: they were not committed."
    return text


def _format_metric(figures: Mapping[str, Any], name: str) -> str:
    value = figures[name]
    if value is None:
        return "cannot be measured"
    if interval := figures["intervals"][name]:
        return f"{value:.3f} ({interval[0]:.3f} to {interval[1]:.3f})"
    return f"{value:.3f}"


def _escape(value: object) -> str:
    """Return users' words as plain text on one line. Not every renderer honours a backslash, so it uses entities."""
    one_line = " ".join(str(value).split())
    return re.sub(r"[\\`*_{}\[\]<>&|!#~@:]", lambda match: f"&#{ord(match[0])};", one_line)
