"""Runs the built-in rules and the user's expectations through Great Expectations, and turns failures into findings.

Great Expectations is imported inside the functions, because importing it takes about 7 seconds.
"""

import logging
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import polars as pl

from threatscope.config.datasets import Expectation
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.dataset import Finding
from threatscope.datasets.validation.rules import Rule, finding_for_row
from threatscope.datasets.validation.tables import Tables

Verdicts = list[dict[str, Any]]  # The content of expectations.json: whether each rule and expectation succeeded.

_RULE_EXPECTATION = "expect_column_values_to_be_in_set"
_RESULT_FORMAT = {"result_format": "COMPLETE", "partial_unexpected_count": 0, "return_unexpected_index_query": False}


def run_suite(
    rules: Sequence[Rule], user_expectations: Sequence[Expectation], tables: Tables, shown_as: str
) -> tuple[list[Finding], Verdicts]:
    """Return the findings and the verdicts of the built-in `rules`, followed by those of the user's expectations.

    `shown_as` is the dataset's name in a finding that is about no single file.
    """
    findings = []
    verdicts = []
    for rule in rules:
        table = tables[rule.table]
        # The rule becomes a column of flags, and the expectation that none of them is set.
        flags = table.select(fails=rule.fails.fill_null(False))
        result = _validate(flags, _build(_RULE_EXPECTATION, {"column": "fails", "value_set": [False]}))
        verdicts.append(_verdict(rule.name, rule.table, _RULE_EXPECTATION, result))
        if not result.success:
            findings += rule.findings(table[list(result.result["unexpected_index_list"])], shown_as)
    for expectation in user_expectations:
        table = tables[expectation.table]
        result = _validate(table, _build(expectation.expect, expectation.arguments))
        verdicts.append(_verdict(expectation.expect, expectation.table, expectation.expect, result))
        if not result.success:
            findings += _expectation_findings(expectation, table, result.result, shown_as)
    return findings, verdicts


def check_expectation(expectation: Expectation) -> None:
    """Raise ThreatscopeError if Great Expectations has no such expectation, or refuses its arguments."""
    _build(expectation.expect, expectation.arguments)


def _build(name: str, arguments: dict[str, Any]) -> Any:
    """Return Great Expectations' object for the expectation called `name`."""
    from great_expectations.exceptions import GreatExpectationsError
    from great_expectations.expectations.registry import get_expectation_impl

    try:
        return get_expectation_impl(name)(**arguments)
    except GreatExpectationsError:
        raise ThreatscopeError(
            f"params.yaml: Great Expectations has no {name}. Names look like expect_column_values_to_be_between."
        ) from None
    except (TypeError, ValueError) as error:
        raise ThreatscopeError(
            f"params.yaml: the arguments of {name} are wrong: {' '.join(str(error).split())}"
        ) from None


@cache
def _batch_definition() -> Any:
    """Return a source of batches in an in-memory context, which writes nothing to disk or to the terminal."""
    import great_expectations as gx
    from great_expectations.data_context.types.base import ProgressBarsConfig

    logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("tables").add_dataframe_asset("table")
    return asset.add_batch_definition_whole_dataframe("whole")


def _validate(table: pl.DataFrame, expectation: Any) -> Any:
    batches = _batch_definition()
    with warnings.catch_warnings(action="ignore"):
        return batches.get_batch({"dataframe": table.to_pandas()}).validate(expectation, result_format=_RESULT_FORMAT)


def _verdict(rule: str, table: str, expect: str, result: Any) -> dict[str, Any]:
    return {"rule": rule, "table": table, "expect": expect, "success": bool(result.success)}


def _expectation_findings(
    expectation: Expectation, table: pl.DataFrame, details: dict[str, Any], shown_as: str
) -> list[Finding]:
    """Return a finding for each row that fails a user's expectation, or one if the table fails as a whole."""
    name = expectation.expect
    arguments = expectation.arguments
    column = arguments.get("column")
    # On a missing column, an expectation fails with no details and no exception.
    if not details and column not in table.columns and name != "expect_column_to_exist":
        raise ThreatscopeError(
            f"params.yaml: {name} cannot be run on {expectation.table} with {arguments}. "
            f"Its columns are {', '.join(table.columns)}."
        )
    failed_indexes = details.get("unexpected_index_list")
    if not failed_indexes:
        message = f"{expectation.table} fail {name} with {arguments}; found {details.get('observed_value')}."
        return [Finding(name, expectation.severity, shown_as, message)]
    findings = []
    for row in table[list(failed_indexes)].iter_rows(named=True):
        subject = f"{column} is {row[column]}, which" if column else "it"
        message = f"{subject} fails {name} with {arguments}."
        findings.append(finding_for_row(name, expectation.severity, message, row, shown_as))
    return findings
