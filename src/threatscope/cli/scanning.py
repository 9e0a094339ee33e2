"""The commands that put a model to work: `scan`, `serve`, `drift` and `export`."""

import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from threatscope.cli.common import Dataset, Json, Model, open_project, print_json, print_lines, print_table
from threatscope.cli.decision_log import LogFolder, NoLog, choose_log_folder
from threatscope.cli.result_lines import result_lines
from threatscope.core.errors import UsageError
from threatscope.core.files import require_empty_folder

if TYPE_CHECKING:
    from threatscope.core.results import Result
    from threatscope.core.units import UnitResult

Sources = Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Images, videos, folders or s3:// prefixes.")]
Views = Annotated[int | None, typer.Option(min=1, help="How many views a unit has. By default the bundle says.")]

FAILING = {"error": {"error"}, "alarm": {"error", "alarm"}, "review": {"error", "alarm", "review"}}  # By --fail-on.


def _output_option(metavar: str, about: str) -> Any:
    return typer.Option(metavar=metavar, help=about, rich_help_panel="Also write")


def scan(
    model: Model,
    sources: Sources,
    watch: Annotated[bool, typer.Option("--watch", help="Keep scanning new files, until Ctrl-C.")] = False,
    unit: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX",
            help="Decide on each bag or person, named by the first group of this pattern on the file's name. "
            "`dicos` or `dicos-bag` takes the name from each file's header.",
        ),
    ] = None,
    views: Views = None,
    unit_wait: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="How long --watch waits for a unit's next view; 5 by default."),
    ] = None,
    fail_on: Annotated[
        Literal["alarm", "review", "error"],
        typer.Option(case_sensitive=False, help="Exit with 1 on this decision or a worse one. An error always does."),
    ] = "error",
    csv: Annotated[Path | None, _output_option("FILE", "A row for each detection.")] = None,
    coco: Annotated[Path | None, _output_option("FILE", "The detections, as `score` reads them.")] = None,
    annotate: Annotated[Path | None, _output_option("DIR", "Copies with their boxes drawn.")] = None,
    redact: Annotated[Path | None, _output_option("DIR", "Copies with threats blacked out, and no metadata.")] = None,
    explain: Annotated[Path | None, _output_option("DIR", "A heat map for each threat.")] = None,
    review: Annotated[Path | None, _output_option("DIR", "The most uncertain images, to correct in CVAT.")] = None,
    review_size: Annotated[
        int, typer.Option(min=1, help="The most images that --review keeps.", rich_help_panel="Also write")
    ] = 100,
    tdr: Annotated[Path | None, _output_option("DIR", "A DICOS report for each unit. Implies --unit dicos.")] = None,
    log: LogFolder = None,
    no_log: NoLog = False,
    as_json: Json = False,
) -> None:
    """Decide on each image, video or bag: clear, review, alarm, or error if it cannot be read."""
    from threatscope.serving.scanning.outputs import Outputs
    from threatscope.serving.scanning.run import scan_sources, watch_sources
    from threatscope.serving.scanning.units import DICOS, WAIT_SECONDS, UnitNames, UnitOptions

    # A report speaks for a whole bag, so it is never written for one view alone.
    pattern = DICOS if tdr and unit is None else unit
    if pattern is None and (views or unit_wait is not None):
        raise UsageError("--views and --unit-wait are about the views of a unit. Give --unit too.")
    wait_seconds = WAIT_SECONDS if unit_wait is None else unit_wait
    units = None if pattern is None else UnitOptions(UnitNames(pattern), views, wait_seconds)
    decisions: set[str] = set()

    def report(result: "Result | UnitResult") -> None:
        answer = result.as_json()
        decisions.update(part["decision"] for part in [answer, *answer.get("images", [])])
        if as_json:
            print_json(answer)
        else:
            print_lines(result_lines(answer))

    log_folder = choose_log_folder(log, no_log, by_default=watch)
    outputs = Outputs(csv, coco, annotate, redact, explain, review, review_size, tdr, log_folder, resume=watch)
    _stop_gently_on_signals()
    (watch_sources if watch else scan_sources)(model, sources, outputs, report, units)
    raise typer.Exit(1 if decisions & FAILING[fail_on] else 0)


def _stop_gently_on_signals() -> None:
    """Make SIGINT and SIGTERM both raise KeyboardInterrupt, so that the scan's files are completed."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="Any address but loopback needs THREATSCOPE_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    shadow: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="A second model to try on each image. Its decisions only go to the metrics."
        ),
    ] = None,
    queue: Annotated[int, typer.Option(min=1, help="Waiting images beyond this many are answered 429.")] = 64,
    upload_mib: Annotated[int, typer.Option(min=1, max=1024, help="The largest upload, in MiB.")] = 64,
    memory_mib: Annotated[int, typer.Option(min=64, help="The memory for all decoded images together, in MiB.")] = 2048,
    poll_seconds: Annotated[float, typer.Option(min=0.1, help="How often to look for a new version of MODEL.")] = 5,
    views: Views = None,
    log: LogFolder = None,
    no_log: NoLog = False,
) -> None:
    """Serve a model over HTTP, with a page to try it. It follows promotions and rollbacks without a restart."""
    from threatscope.serving.http.limits import Limits
    from threatscope.serving.http.server import serve

    limits = Limits(queue, upload_mib, memory_mib)
    folder = choose_log_folder(log, no_log)
    serve(model, host, port, limits=limits, poll_seconds=poll_seconds, shadow=shadow, views=views, log_folder=folder)


def drift(model: Model, sources: Sources, as_json: Json = False) -> None:
    """Compare each source's newest images, scores and alarms with the validation set's. Exits with 1 on drift."""
    from threatscope.runtime.detector import Detector
    from threatscope.serving.scanning.drift import measure_drift

    report = measure_drift(Detector.load(model), sources)
    if as_json:
        print_json(report)
    else:
        _print_drift(report)
    raise typer.Exit(1 if report["drifted"] or report["unreadable"] else 0)


def _print_drift(report: dict[str, Any]) -> None:
    from threatscope.runtime.drift import report_rows

    rows = report_rows(report)
    print_table(list(rows[0]) if rows else [], [list(row.values()) for row in rows])
    for source, source_report in report["sources"].items():
        counts = ", ".join(f"{count:,} {reason}" for reason, count in source_report["reasons"].items())
        if counts:
            print_lines([f"{source}: of {source_report['images']:,} images, {counts}."])
    print_lines(f"{source} cannot be read." for source in report["unreadable"])


def export(
    model: Model,
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    export_format: Annotated[
        Literal["onnx", "openvino", "int8"],
        typer.Option("--format", help="The graph's format. int8 is OpenVINO in INT8."),
    ],
    dataset: Dataset = None,
    as_json: Json = False,
) -> None:
    """Export a model to ONNX or OpenVINO, with its own thresholds, if it validates as well as in PyTorch."""
    require_empty_folder(out)
    project, params = open_project()

    from threatscope.api.export import export_model

    reference, written = export_model(project, params, model, out, export_format, dataset)
    if as_json:
        print_json({"reference": reference.as_json(reference), "written": written.as_json(reference)})
    else:
        print_lines([str(reference), str(written), f"Wrote {out}. Its DECISIONS.md says how to call it."])
