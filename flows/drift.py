"""Reports whether what is being scanned still looks like what the model was validated on."""

import os
from typing import Any

from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.orchestration.events import announce
from threatscope.orchestration.summary import show_table
from threatscope.runtime.drift import report_rows

# isort: split

import httpx
from prefect import flow


@flow
def drift(servers: list[str] | None = None, model: str | None = None, sources: list[str] | None = None) -> None:
    """Asks `threatscope serve` at each of `servers`; and scans the newest images of `sources` with `model`."""
    if not (servers or sources) or bool(model) != bool(sources):
        raise UsageError("Give `servers`, or a `model` with its `sources`, in prefect.yaml.")
    reports = {server: _asked(server) for server in servers or []}
    if model and sources:
        from threatscope.runtime.detector import Detector
        from threatscope.serving.scanning.drift import measure_drift

        reports[model] = measure_drift(Detector.load(model), sources)
    for where, report in reports.items():
        show_table(f"Drift at {where}", report_rows(report))
        if report["drifted"]:
            lines = [f"{source}: {format_list(report['sources'][source]['drifted'])}" for source in report["drifted"]]
            announce(f"Drift at {where}", "\n".join([f"Unlike the validation images of {report['model']}:", *lines]))


def _asked(server: str) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {token}"} if (token := os.environ.get("THREATSCOPE_TOKEN")) else {}
    try:
        return httpx.get(f"{server.rstrip('/')}/drift", headers=headers, timeout=60).raise_for_status().json()
    except httpx.HTTPError as error:
        raise ThreatscopeError(f"{server} gives no report: {str(error).splitlines()[0]}") from None
