"""Reports whether what is being scanned still looks like what the model was validated on."""

from threatscope import UsageError
from threatscope.flows import announce, drift_at_server, drift_in_sources, show_table

# isort: split

from prefect import flow


@flow
def drift(servers: list[str] | None = None, model: str | None = None, sources: list[str] | None = None) -> None:
    """Asks `threatscope serve` at each of `servers`; and scans the newest images of `sources` with `model`."""
    if not (servers or sources) or bool(model) != bool(sources):
        raise UsageError("Give `servers`, or a `model` with its `sources`, in prefect.yaml.")
    reports = {server: drift_at_server(server) for server in servers or []}
    if model and sources:
        reports[model] = drift_in_sources(model, sources)
    for where, report in reports.items():
        show_table(f"Drift at {where}", report.rows)
        if report.drifted:
            lines = [f"{source}: {', '.join(statistics)}" for source, statistics in report.drifted.items()]
            announce(f"Drift at {where}", "\n".join([f"Unlike the validation images of {report.model}:", *lines]))
