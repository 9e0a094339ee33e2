"""Writes the page of an audit: one release, for a reader who is not an engineer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from threatscope.config.params import read_yaml
from threatscope.core.files import read_json
from threatscope.core.pages import render
from threatscope.datasets.splitting.seen_images import count_seen, read_seen, unlisted_models
from threatscope.release.gate.report import verdict_sections
from threatscope.release.gate.result import GateResult
from threatscope.release.lineage.parent_models import PARENT_TAG
from threatscope.release.lineage.teachers import (
    MODEL_LABELLED_TAG,
    TEACHER_SHA256_TAG,
    TEACHER_SYNTHETIC_TAG,
    TEACHER_TAG,
    UNLABELLED_TAG,
)
from threatscope.release.lineage.training_data import describe_training_data
from threatscope.release.version_files import BUNDLE, PROVENANCE, SEEN_FILE, TEACHING_FILE
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry

_ACTIONS = {
    "promote": "Passed, and put into service",
    "override": "Put into service by override",
    "rollback": "Put back into service",
    "refused": "Refused",
    "requested": "Asked for in MLflow; not served",
    "moved": "Put into service without the gate",
    "merged": "Copies of the record reconciled",
}


def audit_page(version: str, files: Path, entries: Sequence[Entry], made: str) -> str:
    """Return the HTML page on `version` (NAME/VERSION), whose bundle and provenance are in the folder `files`.

    `entries` is the model's whole record, and `made` is the date to print. The same arguments give the same page, byte
    for byte: `audit --verify` relies on that.
    """
    bundle = Bundle.load(files / BUNDLE)
    provenance = files / PROVENANCE
    entries_of_version = [entry for entry in entries if entry.bundle_sha256 == bundle.sha256]
    latest_tags = next((entry.tags for entry in reversed(entries_of_version) if entry.tags), {})

    # The verdict that it went into service on, which a later refusal does not undo.
    admissions = [entry for entry in entries_of_version if entry.action in history.GATED]
    verdict = admissions[-1] if admissions else history.last_verdict(entries, bundle.sha256)
    checks = None
    if verdict and verdict.judgement:
        # Without the gate's own answer, which would be green also for a version that has been withdrawn since.
        checks = verdict_sections(GateResult.model_validate(verdict.judgement)).grounds

    return render(
        __file__,
        version=version,
        made=made,
        bundle=bundle,
        threats=[label for label in bundle.manifest.classes if label not in bundle.manifest.context],
        service=history.service_state(entries, bundle.sha256),
        verdict=verdict,
        was_scored=verdict is not None and history.was_scored(verdict),
        withdrawals=history.withdrawals(entries, bundle.sha256),
        checks=checks,
        figures=verdict.figures if verdict and verdict.figures else read_json(provenance / "metrics.json"),
        entries=entries,
        overrides=[entry for entry in entries if entry.action == "override"],
        actions=_ACTIONS,
        **_training_facts(version.partition("/")[0], provenance, latest_tags),
    )


def _training_facts(model: str, provenance: Path, tags: Mapping[str, str]) -> dict[str, Any]:
    """Return the page's values on what a version learnt from. A value is None where nothing says."""
    params = read_yaml(provenance / "params.yaml")
    # A version that the UI has copied from another model has that model's settings. Without tags, its name is unknown.
    train = params["models"].get(tags.get("registered_as", model), {}).get("train") or {}
    dvc_file = min(provenance.glob("*.dvc"), default=None)
    dataset_name = tags.get("dataset")
    if not dataset_name:
        dataset_name = dvc_file.stem if dvc_file else train.get("dataset")
    if train.get("dataset") != dataset_name:  # These are the settings of another model.
        train = {}
    weights = train.get("weights")
    if tags and weights == f"{model}@champion":  # The tags name the parent, unless there was no champion yet.
        weights = None
    trained_on = tags.get("trained_on")
    if train and not trained_on:
        trained_on = describe_training_data(train)
    seen = read_seen(provenance / SEEN_FILE)
    # A version that has never been judged has no entry to hold its tags.
    teaching = read_json(provenance / TEACHING_FILE) if (provenance / TEACHING_FILE).is_file() else {}
    return {
        "trained_on": trained_on,
        "has_settings": bool(train),
        "images_seen": count_seen(seen),
        "unlisted_models": unlisted_models(seen),
        "teacher": teaching.get(TEACHER_TAG),
        "teacher_sha256": teaching.get(TEACHER_SHA256_TAG),
        "has_synthetic_teacher": teaching.get(TEACHER_SYNTHETIC_TAG) == "true",
        "unlabelled": teaching.get(UNLABELLED_TAG),
        "model_labelled_images": int(teaching.get(MODEL_LABELLED_TAG, 0)),
        "dataset_name": dataset_name,
        "raw_data": read_yaml(dvc_file)["outs"][0] if dvc_file else None,
        "data_sha256": tags.get("data_sha256"),
        "only": train.get("only"),
        "started_from": tags.get(PARENT_TAG) or weights or train.get("backbone"),
        "terms": params["datasets"].get(dataset_name, {}).get("terms"),
    }
