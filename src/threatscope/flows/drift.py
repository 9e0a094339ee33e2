"""Drift reports for a flow: whether the images being scanned still look like a model's validation images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.run_log import log_to_flow_run

SERVER_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class DriftReport:
    """How the recent images of each source, such as a lane or a folder, compare with a model's validation images."""

    model: str  # Such as gema/3.
    drifted: dict[str, list[str]]  # For each source that has drifted, the statistics that did, such as brightness.
    rows: list[dict[str, Any]]  # Every statistic of every source, for `show_table`.


def drift_at_server(url: str) -> DriftReport:
    """Return the report of the `threatscope serve` at `url`. THREATSCOPE_TOKEN is sent along if it is set."""
    token = os.environ.get("THREATSCOPE_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        response = httpx.get(f"{url.rstrip('/')}/drift", headers=headers, timeout=SERVER_TIMEOUT_SECONDS)
        response.raise_for_status()
    except httpx.HTTPError as error:
        first_line = str(error).partition("\n")[0]
        raise ThreatscopeError(f"{url} gives no report: {first_line}") from None
    return _parse_report(response.json())


def drift_in_sources(model: str, sources: Sequence[str]) -> DriftReport:
    """Scan the newest images of each folder or s3:// prefix with `model`, and return the report. Call it in a flow."""
    from threatscope.runtime.detector import Detector
    from threatscope.serving.scanning.drift import measure_drift

    with log_to_flow_run():
        return _parse_report(measure_drift(Detector.load(model), sources))


def _parse_report(report: Mapping[str, Any]) -> DriftReport:
    """Read the JSON that `GET /drift` and `threatscope drift --json` give."""
    from threatscope.runtime.drift import report_rows

    drifted = {source: report["sources"][source]["drifted"] for source in report["drifted"]}
    return DriftReport(report["model"], drifted, report_rows(report))
