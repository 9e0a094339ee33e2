"""Runs rules as a Great Expectations suite, and turns each row that fails into a finding."""

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import polars as pl

from threatscope.config.datasets import Expectation
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.dataset import Finding, Severity


@dataclass(frozen=True)
class Rule:
    """`message` is formatted with the row that fails. Tables have `file`, and may have `image` and `line`."""

    name: str
    severity: Severity
    table: str
    expect: str
    arguments: dict[str, Any]
    message: str | None = None

    @classmethod
    def of_user(cls, given: Expectation) -> "Rule":
        return cls(given.expect, given.severity, given.table, given.expect, given.arguments)


@cache
def _context() -> Any:
    # Imported here: it takes seconds, and a stage with nothing to check does without it.
    import great_expectations as gx
    from great_expectations.data_context.types.base import ProgressBarsConfig

    logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("tables").add_dataframe_asset("table")
    return asset.add_batch_definition_whole_dataframe("whole")


def build(rule: Rule) -> Any:
    from great_expectations.exceptions import GreatExpectationsError
    from great_expectations.expectations.registry import get_expectation_impl

    try:
        return get_expectation_impl(rule.expect)(**rule.arguments)
    except GreatExpectationsError:
        raise ThreatscopeError(
            f"params.yaml: Great Expectations has no {rule.expect}. Names look like expect_column_values_to_be_between."
        ) from None
    except (TypeError, ValueError) as error:
        raise ThreatscopeError(
            f"params.yaml: the arguments of {rule.expect} are wrong: {' '.join(str(error).split())}"
        ) from None


def check_expectation(expectation: Expectation) -> None:
    """Raises ThreatscopeError if Great Expectations has no such expectation, or refuses its arguments."""
    build(Rule.of_user(expectation))


def run(rules: Sequence[Rule], tables: Mapping[str, pl.DataFrame], shown_as: str) -> tuple[list[Finding], list[Any]]:
    """The findings, and Great Expectations' verdict on each rule."""
    batches = _context()
    from great_expectations import ExpectationSuite

    by_table = defaultdict(list)
    for rule in rules:
        by_table[rule.table].append(rule)
    findings, verdicts = [], []
    for name, own in by_table.items():
        table = tables[name]
        suite = ExpectationSuite(name)
        suite.expectations = [build(rule) for rule in own]
        for place, expectation in enumerate(suite.expectations):
            expectation.meta = {"place": place}
        # Converting text columns that no rule reads would take most of the time.
        read = [column for column in table.columns if any(repr(column) in repr(rule.arguments) for rule in own)]
        of_user = any(rule.message is None for rule in own)
        frame = table.select(table.columns if of_user else read or table.columns[:1]).to_pandas()
        with warnings.catch_warnings(action="ignore"):
            results = batches.get_batch({"dataframe": frame}).validate(suite, result_format=_RESULT_FORMAT).results
        for result in sorted(results, key=lambda result: result.expectation_config.meta["place"]):
            rule = own[result.expectation_config.meta["place"]]
            verdicts.append({"rule": rule.name, "table": name, "expect": rule.expect, "success": bool(result.success)})
            if not result.success:
                findings += _findings(rule, table, result, shown_as)
    return findings, verdicts


_RESULT_FORMAT = {"result_format": "COMPLETE", "partial_unexpected_count": 0, "return_unexpected_index_query": False}


def run_directly(
    rules: Sequence[Rule], tables: Mapping[str, pl.DataFrame], shown_as: str
) -> tuple[list[Finding], list[Any]]:
    """The findings of our own rules, for `check`: importing Great Expectations takes longer than all else it does."""
    findings = []
    for rule in sorted(rules, key=lambda rule: [one.table for one in rules].index(rule.table)):
        table = tables[rule.table]
        limits = rule.arguments.get("min_value", -math.inf), rule.arguments.get("max_value", math.inf)
        if "column" not in rule.arguments:
            findings += [Finding(rule.name, rule.severity, shown_as, str(rule.message))] * (len(table) < limits[0])
            continue
        value = pl.col(rule.arguments["column"]).cast(pl.Float64).fill_nan(None)
        fails = value.is_null() if rule.expect.endswith("not_be_null") else ~value.is_between(*limits)
        findings += _of_rows(rule, table.filter(fails), shown_as)
    return findings, []


def _findings(rule: Rule, table: pl.DataFrame, result: Any, shown_as: str) -> list[Finding]:
    # A missing column fails with no result and no exception.
    if not result.result and rule.arguments.get("column", "") not in table.columns and "to_exist" not in rule.expect:
        raise ThreatscopeError(
            f"params.yaml: {rule.expect} cannot be run on {rule.table} with {rule.arguments}. "
            f"Its columns are {', '.join(table.columns)}."
        )
    if not (places := result.result.get("unexpected_index_list")):
        found = result.result.get("observed_value")
        message = rule.message or f"{rule.table} fail {rule.expect} with {rule.arguments}; found {found}."
        return [Finding(rule.name, rule.severity, shown_as, message)]
    return _of_rows(rule, table[list(places)], shown_as)


def _of_rows(rule: Rule, failed: pl.DataFrame, shown_as: str) -> list[Finding]:
    findings = []
    for row in failed.iter_rows(named=True):
        value = f"{column} is {row[column]}, which" if (column := rule.arguments.get("column")) else "it"
        message = (
            rule.message.format_map(row) if rule.message else f"{value} fails {rule.expect} with {rule.arguments}."
        )
        findings.append(
            Finding(rule.name, rule.severity, row.get("file", shown_as), message, row.get("image"), row.get("line"))
        )
    return findings
