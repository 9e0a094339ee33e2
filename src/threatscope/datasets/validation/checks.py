"""Validates a dataset as it was read, and each dataset derived from it, and sets aside what the user names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import polars as pl

from threatscope.config.datasets import Expectation, SetAside, Validate
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.datasets.dataset import Dataset, findings_table
from threatscope.datasets.splitting.duplicates.label_conflicts import label_differences
from threatscope.datasets.summary import MOST_ERRORS_SHOWN
from threatscope.datasets.validation.expectations import Verdicts, run_suite
from threatscope.datasets.validation.rules import CLASS_RATIO_RULE, DERIVED_RULES, FILE_RULES, RAW_RULES
from threatscope.datasets.validation.tables import Tables, label_tables, split_tables


def validate(dataset: Dataset, settings: Validate) -> tuple[Dataset, Verdicts]:
    """Validate a dataset as it was read, with Great Expectations.

    Returns the dataset with the new findings, and the verdict on each rule. The images that `settings.set_aside`
    names, by file or by rule, are taken out of use. Errors raise nothing here: see `stop_on_errors`.
    """
    dataset, tables = _prepare(dataset, settings)
    findings, verdicts = run_suite(RAW_RULES, settings.expectations, tables, dataset.info.shown_as)
    return _apply_set_aside(dataset.with_findings(findings), settings.set_aside), verdicts


def validate_quickly(dataset: Dataset, settings: Validate) -> Dataset:
    """Return the same dataset as `validate`, but load Great Expectations only if the user has expectations.

    Importing it takes about 7 seconds, which is longer than `check` takes on a few thousand images.
    """
    if settings.expectations:
        return validate(dataset, settings)[0]
    dataset, tables = _prepare(dataset, settings)
    findings = []
    for rule in RAW_RULES:
        findings += rule.findings(tables[rule.table].filter(rule.fails), dataset.info.shown_as)
    return _apply_set_aside(dataset.with_findings(findings), settings.set_aside)


def validate_derived(
    dataset: Dataset, user_expectations: Sequence[Expectation] = (), threat_share: float | None = None
) -> tuple[Dataset, Verdicts]:
    """Validate a dataset that was split or resampled. Returns it with any new findings, and the verdicts.

    `threat_share` is the share of training images with a threat that a resampling step promised.
    """
    in_use = dataset.where(pl.col("uses") > 0)
    rules = list(DERIVED_RULES)
    tables = label_tables(in_use) | split_tables(in_use)
    if threat_share is not None:
        rules.append(CLASS_RATIO_RULE)
        tables["ratio"] = pl.DataFrame({"actual": [share_with_threats(dataset)], "promised": [threat_share]})
    findings, verdicts = run_suite(rules, user_expectations, tables, dataset.info.shown_as)
    known = set(dataset.list_findings())
    return dataset.with_findings(finding for finding in findings if finding not in known), verdicts


def share_with_threats(dataset: Dataset) -> float:
    """Return the share of an epoch's training images that show a threat, counting each as often as it is used."""
    uses = pl.col("uses")
    return dataset.in_split("train").images.select(uses.filter(dataset.has_threat()).sum() / uses.sum()).item()


def stop_on_errors(dataset: Dataset, how_to_set_aside: Callable[[list[str]], str]) -> None:
    """Raise ThreatscopeError, listing the first errors, if the dataset has any.

    `how_to_set_aside` takes the rules that can be set aside, and says how the user does that in this command.
    """
    errors = dataset.list_findings("error")
    if not errors:
        return
    lines = [str(error) for error in errors[:MOST_ERRORS_SHOWN]]
    if len(errors) > MOST_ERRORS_SHOWN:
        lines.append(f"... and {len(errors) - MOST_ERRORS_SHOWN} more errors.")
    avoidable_rules = sorted({error.rule for error in errors if error.image or error.rule in FILE_RULES})
    if avoidable_rules:
        lines.append(f"To go on without these images, {how_to_set_aside(avoidable_rules)}")
    raise ThreatscopeError("\n".join(lines))


def _prepare(dataset: Dataset, settings: Validate) -> tuple[Dataset, Tables]:
    """Set aside what the user named, and return the dataset and the tables of its remaining readable images."""
    known_rules = FILE_RULES | {rule.name for rule in RAW_RULES}
    known_rules |= {expectation.expect for expectation in settings.expectations}
    if unknown := set(settings.set_aside.rules) - known_rules:
        raise ThreatscopeError(
            f"validate.set_aside.rules names {format_list(unknown)}. "
            f"The rules are {format_list(sorted(known_rules), 30)}."
        )
    dataset = _apply_set_aside(dataset, settings.set_aside)
    usable = dataset.in_use().where(pl.col("sha256").is_not_null())
    return dataset, label_tables(usable) | {"copies": label_differences(usable)}


def _apply_set_aside(dataset: Dataset, set_aside: SetAside) -> Dataset:
    """Take the images that the user named out of use. Their errors stay on record, as warnings."""
    folder = dataset.info.shown_as

    def is_named(path: str) -> bool:
        return _matches_any(path, set_aside.files, folder)

    findings = dataset.list_findings()
    reasons = {name: "by-name" for name in dataset.images["name"] if is_named(name)} if set_aside.files else {}
    for finding in findings:
        is_error_in_named_file = finding.severity == "error" and is_named(finding.file)
        if finding.image and (finding.rule in set_aside.rules or is_error_in_named_file):
            reasons.setdefault(finding.image, finding.rule)
    dataset = dataset.with_set_aside(reasons)

    out_of_use = set(dataset.images.drop_nulls("set_aside")["name"])
    for index, finding in enumerate(findings):
        if finding.severity != "error":
            continue
        if finding.image is None:
            is_excused = finding.rule in FILE_RULES and (finding.rule in set_aside.rules or is_named(finding.file))
        else:
            is_excused = finding.image in out_of_use
        if is_excused:
            findings[index] = finding._replace(severity="warning", message=f"(set aside) {finding.message}")
    return replace(dataset, findings=findings_table(findings))


def _matches_any(path: str, patterns: list[str], folder: str) -> bool:
    """Return whether a name or a glob fits the file's base name, or its path with or without the dataset's folder."""
    path = path.removeprefix(folder + "/")
    spellings = (path, path.rpartition("/")[2], f"{folder}/{path}")
    return any(spelling == pattern or fnmatchcase(spelling, pattern) for pattern in patterns for spelling in spellings)
