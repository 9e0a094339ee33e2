"""Chooses whose labels hold when a dataset has one image several times.

A later delivery corrects an earlier one. But an image that is only assumed to be clean corrects nobody's labels,
and a model's labels correct nothing at all.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from threatscope.config.names import fold
from threatscope.datasets.dataset import MODEL_CHOSEN, MODEL_LABELLED, Dataset, Finding
from threatscope.datasets.ingestion.raw_dataset import RawDataset, delivery_folder, delivery_number
from threatscope.io.file_names import stem

BY_MODEL, ASSUMED, BY_PERSON = range(3)


class Version(NamedTuple):
    """One appearance of an image."""

    name: str
    authority: int
    delivery: int
    threats: int
    in_use: bool
    chosen: bool  # By a model.

    @property
    def rank(self) -> tuple[int, int]:
        return self.authority, self.delivery


def newest_labels(dataset: Dataset, reading: RawDataset) -> Dataset:
    """Sets aside each image for which the dataset has better labels, with a finding."""
    if len(reading.formats) == 1 and not any(entry.assumed for entry in reading.entries.values()):
        return dataset
    dataset = _without_repeats_of_labelled(dataset)
    findings = {}
    for versions in _repeated(dataset, reading, "sha256"):
        for version in versions:
            if version.in_use and (better := _better(version, versions)):
                findings[version.name] = _superseded(version, better, reading)
    # A file that was saved again has other bytes, but the same name and picture.
    for versions in _repeated(dataset, reading, "copies", "stem"):
        labelled = [version for version in versions if version.authority == BY_PERSON and version.threats]
        for version in versions:
            if labelled and version.in_use and version.authority == ASSUMED:
                findings.setdefault(version.name, _superseded(version, labelled[-1], reading))
    is_outdated = (pl.col("rule") == "model-labelled") & pl.col("image").is_in(list(findings))
    dataset = replace(dataset, findings=dataset.findings.filter(~is_outdated))
    dataset = dataset.with_findings(findings[name] for name in sorted(findings))
    return _set_aside_late_images(dataset.with_set_aside(dict.fromkeys(findings, "superseded")), reading)


def _without_repeats_of_labelled(dataset: Dataset) -> Dataset:
    """An image that has its labels elsewhere in the dataset is not reported as unlabelled."""
    labelled = dataset.in_use().images["sha256"].drop_nulls()
    is_repeat = pl.col("set_aside").eq_missing("unlabelled") & pl.col("sha256").is_in(labelled.implode())
    repeats = dataset.images.filter(is_repeat)["name"]
    reason = pl.when(is_repeat).then(pl.lit("superseded")).otherwise("set_aside")
    is_outdated = (pl.col("rule") == "unlabelled") & pl.col("image").is_in(repeats.implode())
    findings = dataset.findings.filter(~is_outdated.fill_null(False))
    return replace(dataset, images=dataset.images.with_columns(set_aside=reason), findings=findings)


def _repeated(dataset: Dataset, reading: RawDataset, *keys: str) -> list[list[Version]]:
    """The sets of labelled images that agree on `keys`."""
    threats = dict(dataset.threat_boxes.group_by("image").len().rows())
    has_labels = ~pl.col("set_aside").is_in(["unlabelled", "superseded"]).fill_null(False)
    images = dataset.images.drop_nulls("sha256").filter(has_labels)
    images = images.with_columns(stem=pl.Series([fold(stem(name)) for name in images["name"]], dtype=pl.String))
    sets = defaultdict(list)
    for row in images.filter(pl.len().over(keys) > 1).iter_rows(named=True):
        name = row["name"]
        authority = ASSUMED if reading.entries[name].assumed else BY_PERSON
        sets[tuple(row[key] for key in keys)].append(
            Version(
                name,
                BY_MODEL if row["model_role"] == MODEL_LABELLED else authority,
                delivery_number(name),
                threats.get(name, 0),
                in_use=row["set_aside"] is None,
                chosen=row["model_role"] == MODEL_CHOSEN,
            )
        )
    return [sorted(versions, key=lambda version: version.rank) for versions in sets.values()]


def _better(version: Version, versions: list[Version]) -> Version | None:
    """The best of `versions`, which are in order of rank, if it takes the place of `version`."""
    for other in reversed(versions):
        if other.rank <= version.rank:
            return None
        if version.authority < BY_PERSON:
            return other
        # A review set may correct training labels only, so `split` decides on those.
        if other.in_use and (version.chosen or not other.chosen):
            return other
    return None


def _superseded(version: Version, better: Version, reading: RawDataset) -> Finding:
    threats = version.threats if version.authority == BY_PERSON else 0
    return superseded(reading.show(version.name), version.name, threats, better.name, better.threats)


def superseded(shown: str, name: str, threats: int, newer: str, newer_threats: int) -> Finding:
    """The finding for an image whose labels give way to those of `newer`. A person saw `threats` in it."""
    if newer_threats < threats:
        message = (
            f"it has {threats} threats here, but {newer_threats} in the newer labels of {newer}, and those are used."
        )
        return Finding("threat-removed", "warning", shown, message, name)
    return Finding("superseded", "info", shown, f"it is also {newer}, whose labels are used.", name)


def _set_aside_late_images(dataset: Dataset, reading: RawDataset) -> Dataset:
    """An image is not taken as clean if another delivery had labels for it, before or after the image itself came."""
    unused = {}
    for finding in reading.findings:
        if finding.rule == "missing-image":
            quoted = re.search(r"""(['"])(.+)\1""", finding.message)
            image = quoted[2].replace("\\", "/") if quoted else finding.file
            unused[fold(stem(image))] = finding.file
    findings = []
    for name in dataset.in_use().images["name"] if unused else ():
        file = unused.get(fold(stem(name)))
        if (
            file
            and reading.entries[name].assumed
            and delivery_folder(file.removeprefix(reading.show(""))) != delivery_folder(name)
        ):
            message = f"it has no labels here, but {file} labels an image of this name. It is set aside."
            findings.append(Finding("labelled-elsewhere", "warning", reading.show(name), message, name))
    return dataset.with_findings(findings).with_set_aside({str(finding.image): finding.rule for finding in findings})
