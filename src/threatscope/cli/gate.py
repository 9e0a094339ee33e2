"""The gate as a command of its own, on results files."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from threatscope.cli import common
from threatscope.cli.common import Json, print_json, print_lines, print_table
from threatscope.cli.promotion import FirstCategory, Split, Truth
from threatscope.core.errors import UsageError

if TYPE_CHECKING:
    from threatscope.release.gate.result import GateResult


def gate(
    truth: Truth,
    candidate: Annotated[Path, typer.Argument(help="The candidate's COCO results file.")],
    alarm: Annotated[float, typer.Option(help="The score that raises an alarm. Do not choose it on this data.")],
    review: Annotated[float, typer.Option(help="The score that sends an image to review.")],
    champion: Annotated[Path | None, typer.Option(help="The champion's results on the same images.")] = None,
    champion_alarm: Annotated[float | None, typer.Option(help="The champion's own. By default, --alarm.")] = None,
    champion_review: Annotated[float | None, typer.Option(help="The champion's own. By default, --review.")] = None,
    earlier: Annotated[list[Path] | None, typer.Option(help="An earlier champion's results. Repeat for more.")] = None,
    earlier_alarm: Annotated[list[float] | None, typer.Option(help="One for each --earlier, in order.")] = None,
    earlier_review: Annotated[list[float] | None, typer.Option(help="One for each --earlier, in order.")] = None,
    params: Annotated[
        Path | None, typer.Option(help="A params.yaml, or a file with its `gate` and `package` sections.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Whose criteria apply, if --params has several models.")] = None,
    split: Split = None,
    first_category: FirstCategory = 1,
    context: common.Context = None,
    group: common.Group = None,
    slices: common.Slices = None,
    report: Annotated[Path | None, typer.Option(help="Write the report to this HTML file.")] = None,
    as_json: Json = False,
) -> None:
    """Run the gate on anyone's predictions. It exits with 0 only for a pass."""
    if not champion and (earlier or champion_alarm is not None or champion_review is not None):
        raise UsageError("--earlier, --champion-alarm and --champion-review need --champion. Give its results file.")
    if model and not params:
        raise UsageError("--model needs --params. Give the file that has this model's criteria.")
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--report is {report}, but should end in .html.")
    _check_thresholds(alarm, review, "--")
    earlier = earlier or []
    earlier_alarms = _one_each(earlier_alarm, len(earlier), champion_alarm, "alarm")
    earlier_reviews = _one_each(earlier_review, len(earlier), champion_review, "review")

    from threatscope.core.files import write_atomically
    from threatscope.evaluation.ground_truth import load_truth
    from threatscope.release.gate.results_files import Criteria, ResultsFile, ResultsGate, read_criteria

    def rival(path: Path, its_alarm: float | None, its_review: float | None, prefix: str) -> ResultsFile:
        given = {"alarm": its_alarm, "review": its_review}
        assumed = tuple(decision for decision, threshold in given.items() if threshold is None)
        results = ResultsFile(
            path, alarm if its_alarm is None else its_alarm, review if its_review is None else its_review, assumed
        )
        _check_thresholds(results.alarm, results.review, prefix)
        return results

    champions = [rival(champion, champion_alarm, champion_review, "--champion-")] if champion else []
    champions += [rival(*given, "--earlier-") for given in zip(earlier, earlier_alarms, earlier_reviews, strict=True)]
    criteria, context_in_params = read_criteria(params, model) if params else (Criteria(), [])
    labels, test = load_truth(truth, split, first_category, context or context_in_params, group, slices or [])
    trial = ResultsGate(labels, test, ResultsFile(candidate, alarm, review), champions, criteria)
    if report:
        write_atomically(report, trial.report().encode())
    if as_json:
        print_json(trial.judgement.model_dump(mode="json"))
    else:
        print(f"Verdict: {trial.judgement.verdict}{', on synthetic images' if test.info.synthetic else ''}.\n")
        print_checks(trial.judgement)
    raise typer.Exit(0 if trial.judgement.verdict == "pass" else 1)


def print_checks(judgement: "GateResult") -> None:
    """The checks, what would settle the verdict, and the notes. Classes and slices that pass are only counted."""
    listed = [check for check in judgement.checks if not check.part or check.result != "pass"]
    print_table(["Result", "Check", "Why"], [[check.result, check.name, check.reason] for check in listed])
    lines = [""]
    if unlisted := len(judgement.checks) - len(listed):
        lines.append(f"Checks on classes and slices that passed: {unlisted:,}. --json lists them.")
    if judgement.what_would_settle:
        lines.append(judgement.what_would_settle)
    print_lines([*lines, *judgement.notes])


def _one_each(given: list[float] | None, files: int, of_champion: float | None, decision: str) -> list[float | None]:
    """The earlier champions' thresholds. If the champion has one of its own, they cannot be assumed to share any."""
    if not given and of_champion is None:
        return [None] * files
    if len(given or []) != files:
        raise UsageError(
            f"There are {files} --earlier and {len(given or [])} --earlier-{decision}. "
            "Give each earlier champion the threshold that it was served at, in the same order."
        )
    return list(given or [])


def _check_thresholds(alarm: float, review: float, prefix: str) -> None:
    if not 0 <= review <= alarm <= 1:
        raise UsageError(
            f"{prefix}alarm is {alarm:g} and {prefix}review is {review:g}. "
            "Both should be from 0 to 1, and the review threshold no higher than the alarm's."
        )
