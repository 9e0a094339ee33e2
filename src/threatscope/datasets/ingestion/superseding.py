"""Chooses whose labels hold when a dataset has one image several times.

A later delivery corrects an earlier one. But an image that is only assumed to be clean corrects nobody's labels,
and a model's labels correct nothing at all.
"""

from collections import defaultdict
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import polars as pl

from threatscope.config.names import fold
from threatscope.datasets.dataset import MODEL_CHOSEN, MODEL_LABELLED, Dataset, Finding
from threatscope.datasets.ingestion.raw_dataset import RawDataset, delivery_folder, delivery_number
from threatscope.io.file_names import stem


class Authority(IntEnum):
    """Who says what an image shows. A higher authority overrules a lower one, whichever came later."""

    MODEL = 0
    ASSUMED_CLEAN = 1
    PERSON = 2


class Occurrence(NamedTuple):
    """One of the files that hold the same image, and what is known of its labels."""

    name: str
    authority: Authority
    delivery: int
    threats: int  # The count of its threat boxes.
    in_use: bool
    chosen: bool  # A model chose the image for a review set.

    @property
    def rank(self) -> tuple[int, int]:
        """Orders the occurrences of an image from the least to the most trusted."""
        return self.authority, self.delivery


def keep_best_labels(dataset: Dataset, raw: RawDataset) -> Dataset:
    """Set aside, with a finding, each image that the dataset also has with better or newer labels."""
    if len(raw.formats) == 1 and not any(entry.assumed for entry in raw.entries.values()):
        return dataset
    dataset = _supersede_unlabelled_repeats(dataset)
    findings = {}
    for occurrences in _repeated_images(dataset, raw, "sha256"):
        for occurrence in occurrences:
            better = _replacement(occurrence, occurrences)
            if occurrence.in_use and better:
                findings[occurrence.name] = _finding_for(occurrence, better, raw)
    # A file that was saved again has other bytes, but the same name and picture.
    for occurrences in _repeated_images(dataset, raw, "copies", "stem"):
        labelled = [
            occurrence for occurrence in occurrences if occurrence.authority == Authority.PERSON and occurrence.threats
        ]
        for occurrence in occurrences:
            if labelled and occurrence.in_use and occurrence.authority == Authority.ASSUMED_CLEAN:
                findings.setdefault(occurrence.name, _finding_for(occurrence, labelled[-1], raw))
    is_outdated = (pl.col("rule") == "model-labelled") & pl.col("image").is_in(list(findings))
    dataset = replace(dataset, findings=dataset.findings.filter(~is_outdated))
    dataset = dataset.with_findings(findings[name] for name in sorted(findings))
    return _set_aside_labelled_elsewhere(dataset.with_set_aside(dict.fromkeys(findings, "superseded")), raw)


def _supersede_unlabelled_repeats(dataset: Dataset) -> Dataset:
    """Mark an unlabelled image as superseded if the same file has labels elsewhere in the dataset."""
    labelled = dataset.in_use().images["sha256"].drop_nulls()
    is_repeat = pl.col("set_aside").eq_missing("unlabelled") & pl.col("sha256").is_in(labelled.implode())
    repeats = dataset.images.filter(is_repeat)["name"]
    reason = pl.when(is_repeat).then(pl.lit("superseded")).otherwise("set_aside")
    is_outdated = (pl.col("rule") == "unlabelled") & pl.col("image").is_in(repeats.implode())
    findings = dataset.findings.filter(~is_outdated.fill_null(False))
    return replace(dataset, images=dataset.images.with_columns(set_aside=reason), findings=findings)


def _repeated_images(dataset: Dataset, raw: RawDataset, *keys: str) -> list[list[Occurrence]]:
    """Return the sets of labelled images that agree on the columns `keys`, each in order of rank."""
    threats = dict(dataset.threat_boxes.group_by("image").len().rows())
    has_labels = ~pl.col("set_aside").is_in(["unlabelled", "superseded"]).fill_null(False)
    images = dataset.images.drop_nulls("sha256").filter(has_labels)
    images = images.with_columns(stem=pl.Series([fold(stem(name)) for name in images["name"]], dtype=pl.String))
    sets = defaultdict(list)
    for row in images.filter(pl.len().over(keys) > 1).iter_rows(named=True):
        name = row["name"]
        authority = Authority.ASSUMED_CLEAN if raw.entries[name].assumed else Authority.PERSON
        sets[tuple(row[key] for key in keys)].append(
            Occurrence(
                name,
                Authority.MODEL if row["model_role"] == MODEL_LABELLED else authority,
                delivery_number(name),
                threats.get(name, 0),
                in_use=row["set_aside"] is None,
                chosen=row["model_role"] == MODEL_CHOSEN,
            )
        )
    return [sorted(occurrences, key=lambda occurrence: occurrence.rank) for occurrences in sets.values()]


def _replacement(occurrence: Occurrence, occurrences: list[Occurrence]) -> Occurrence | None:
    """Return the best of `occurrences`, which are in order of rank, if its labels replace those of `occurrence`."""
    for other in reversed(occurrences):
        if other.rank <= occurrence.rank:
            return None
        if occurrence.authority < Authority.PERSON:
            return other
        # A review set may correct training labels only, so `split` decides on those.
        if other.in_use and (occurrence.chosen or not other.chosen):
            return other
    return None


def _finding_for(occurrence: Occurrence, better: Occurrence, raw: RawDataset) -> Finding:
    threats = occurrence.threats if occurrence.authority == Authority.PERSON else 0
    return superseded_finding(raw.show(occurrence.name), occurrence.name, threats, better.name, better.threats)


def superseded_finding(shown: str, name: str, threats: int, newer: str, newer_threats: int) -> Finding:
    """Return the finding for the image `name`, whose labels give way to those of the image `newer`.

    It is a warning if `newer_threats` is less than `threats`, the number that a person saw in the image before. `shown`
    is the image's path in messages.
    """
    if newer_threats < threats:
        message = (
            f"it has {threats} threats here, but {newer_threats} in the newer labels of {newer}, and those are used."
        )
        return Finding("threat-removed", "warning", shown, message, name)
    return Finding("superseded", "info", shown, f"it is also {newer}, whose labels are used.", name)


def _set_aside_labelled_elsewhere(dataset: Dataset, raw: RawDataset) -> Dataset:
    """Set aside each image that is assumed to be clean, although another delivery has labels for its name."""
    label_files = {fold(missing.image_stem): missing.file for missing in raw.missing_images}
    if not label_files:
        return dataset
    findings = []
    for name in dataset.in_use().images["name"]:
        file = label_files.get(fold(stem(name)))
        if file is None or not raw.entries[name].assumed:
            continue
        if delivery_folder(file.removeprefix(raw.show(""))) != delivery_folder(name):
            message = f"it has no labels here, but {file} labels an image of this name. It is set aside."
            findings.append(Finding("labelled-elsewhere", "warning", raw.show(name), message, name))
    return dataset.with_findings(findings).with_set_aside({str(finding.image): finding.rule for finding in findings})
