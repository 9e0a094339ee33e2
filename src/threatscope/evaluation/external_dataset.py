"""The `evaluate` command: scores a model on a dataset outside any project, as the stage scores a test split."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from threatscope.config.datasets import Ingest
from threatscope.config.evaluation import Evaluate
from threatscope.config.names import fold
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.datasets.dataset import MODEL_CHOSEN, MODEL_LABELLED, Dataset
from threatscope.datasets.external import check_folder, parse_ingest_options, refuse_errors
from threatscope.datasets.ingestion.raw_dataset import RawDataset, read_folder
from threatscope.datasets.ingestion.sources import open_source
from threatscope.datasets.splitting.seen_images import find_test_leakage, unlisted_models
from threatscope.datasets.storage import shards_in_place
from threatscope.datasets.summary import count_values
from threatscope.evaluation.metrics import Metrics, compute_metrics
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.scoring import evaluate_model
from threatscope.runtime.bundle import Manifest
from threatscope.runtime.detector import Detector


def evaluate_folder(
    detector: Detector,
    source: str,
    options: dict[str, Any],
    settings: Evaluate,
    split: str | None = None,
    set_aside: Sequence[str] = (),
    seen: pl.DataFrame | None = None,
) -> tuple[Metrics, EvaluationResult]:
    """Return the figures of `metrics.json`, and the result that they were computed from.

    `source` is the dataset's folder or address, and `options` are the `ingest` settings to read it with. `set_aside`
    names the validation rules whose images are left out. `seen` lists the images that the model was trained and tuned
    on, if that is known.
    """
    manifest = detector.manifest
    shown_as = source.rstrip("/")
    with open_source(source) as folder, tempfile.TemporaryDirectory(prefix="threatscope-") as scratch:
        ingest = _with_model_classes(folder, shown_as, parse_ingest_options(folder, options), manifest)
        dataset = check_folder(folder, ingest, shown_as, set_aside)
        refuse_errors(dataset)
        dataset = _select_split(dataset, split)
        truth = _images_to_score(dataset)
        evaluation = evaluate_model(detector, truth, shards_in_place(truth.images, folder, Path(scratch)))
    figures = compute_metrics(evaluation, detector.bundle.operating_points, settings)
    figures["notes"] = [*_leakage_notes(truth, seen), *_dataset_notes(dataset, truth, manifest), *figures["notes"]]
    return figures, evaluation


def _with_model_classes(folder: Path, shown_as: str, settings: Ingest, manifest: Manifest) -> Ingest:
    """Return the settings that read the data with the model's spelling of each class, and with its context classes."""
    context = list(dict.fromkeys([*manifest.context, *settings.context]))
    settings = settings.model_copy(update={"classes": manifest.classes, "context": context})
    raw = read_folder(folder, settings, shown_as)
    _refuse_mismatched_classes(raw, settings, manifest)
    return settings.model_copy(update={"classes": list(dict.fromkeys([*manifest.classes, *raw.classes]))})


def _refuse_mismatched_classes(raw: RawDataset, settings: Ingest, manifest: Manifest) -> None:
    """Raise UsageError if the dataset and the model each have a class that the other lacks.

    They may be one class under two names. A `pistol` that the model calls `gun` would unfairly score 0.
    """
    context = set(map(fold, settings.context))
    labelled = {box.name for entry in raw.entries.values() for box in entry.boxes}
    named_by_user = context | set(map(fold, settings.rename.values()))
    unknown = sorted(name for name in labelled - set(manifest.classes) if fold(name) not in named_by_user)
    unmatched = [name for name in manifest.classes if name not in labelled and fold(name) not in context]
    if unknown and unmatched:
        raise UsageError(
            f"{raw.shown_as} has {format_list(unknown)}, which the model does not know, and lacks the model's "
            f"{format_list(unmatched)}. If they are the same, pass --rename '{unknown[0]}={unmatched[0]}'. For a class "
            f"that is no threat, pass --context. For a threat that is new to the model, pass "
            f"--rename '{unknown[0]}={unknown[0]}'."
        )


def _select_split(dataset: Dataset, split: str | None) -> Dataset:
    if split is None:
        return dataset
    supplied = count_values(dataset.images["supplied_split"])
    if split not in supplied:
        raise UsageError(
            f"{dataset.info.shown_as} has no {split} split. The splits that it has: {format_list(supplied)}."
        )
    return dataset.where(pl.col("supplied_split") == split)


def _images_to_score(dataset: Dataset) -> Dataset:
    """Return the images in use, without those whose labels are a model's."""
    in_use = dataset.in_use()
    truth = in_use.where(pl.col("model_role").ne_missing(MODEL_LABELLED))
    if truth.images.is_empty() and not in_use.images.is_empty():
        raise ThreatscopeError(
            f"All labels of {dataset.info.shown_as} are a model's, so they cannot judge one. "
            "Correct them; or, if a person has checked them, pass --labels confirmed."
        )
    return truth


def _dataset_notes(dataset: Dataset, truth: Dataset, manifest: Manifest) -> list[str]:
    """Say what was left out, and what the model does not know. `truth` is the part of `dataset` that was scored."""
    notes = []
    if manifest.synthetic and not truth.info.synthetic:
        notes.append("The model was trained on synthetic images.")
    left_out = count_values(dataset.images["set_aside"])
    if model_labelled := len(dataset.in_use().images) - len(truth.images):
        left_out["model-labelled"] = model_labelled
    if left_out:
        counts = ", ".join(f"{count:,} ({rule})" for rule, count in left_out.items())
        notes.append(f"Images left out: {counts}.")
    if chosen := len(truth.images.filter(model_role=MODEL_CHOSEN)):
        notes.append(f"A model chose {chosen:,} of the images, so they are no fair sample.")
    if unknown := sorted(set(truth.threat_boxes["class"]) - set(manifest.classes)):
        notes.append(
            f"The model does not know {format_list(unknown)}. Each scores an AP of 0, and counts in Pd as a threat "
            "that any alarm on it catches. For a class that is no threat, pass --context."
        )
    return notes


def _leakage_notes(truth: Dataset, seen: pl.DataFrame | None) -> list[str]:
    """Say if the model has seen any of these images, or if that cannot be known."""
    if seen is None:
        return ["A bundle does not list the images that it was trained on. Any of them here flatter the figures."]
    # Only pictures are compared: another site may well call its people and bags by the same names.
    pictures = seen.drop("group", "unit")
    as_test = replace(truth, images=truth.images.with_columns(split=pl.lit("test"), uses=1))
    if leaked := find_test_leakage(pictures, as_test).leaked:
        return [
            f"The model was trained or tuned on {len(leaked):,} of the {len(truth.images):,} images, or on copies of "
            f"them, so the figures flatter it: {format_list(leaked, 3)}."
        ]
    if unknown := unlisted_models(seen):
        return [f"The images of {format_list(unknown)} are not known. Any of them here flatter the figures."]
    return []
