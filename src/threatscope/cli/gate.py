"""The gate as a command of its own, on results files."""

from pathlib import Path
from typing import Annotated

import typer

from threatscope.cli import common
from threatscope.cli.common import FirstCategory, Json, Split, Truth, print_json
from threatscope.core.display import as_text
from threatscope.core.errors import UsageError


def gate(
    truth: Truth,
    candidate: Annotated[Path, typer.Argument(help="The candidate's COCO results file.")],
    alarm: Annotated[float, typer.Option(help="The score that raises an alarm. Do not choose it on this data.")],
    review: Annotated[float, typer.Option(help="The score that sends an image to review.")],
    champion: Annotated[
        Path | None, typer.Option(help="The results of the model in service, on the same images.")
    ] = None,
    champion_alarm: Annotated[
        float | None, typer.Option(help="The champion's alarm threshold. By default, --alarm.")
    ] = None,
    champion_review: Annotated[
        float | None, typer.Option(help="The champion's review threshold. By default, --review.")
    ] = None,
    earlier: Annotated[list[Path] | None, typer.Option(help="An earlier champion's results. Repeat for more.")] = None,
    earlier_alarm: Annotated[
        list[float] | None, typer.Option(help="An alarm threshold for each --earlier, in order.")
    ] = None,
    earlier_review: Annotated[
        list[float] | None, typer.Option(help="A review threshold for each --earlier, in order.")
    ] = None,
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
    earlier_alarms = _earlier_thresholds(earlier_alarm, len(earlier), champion_alarm, "alarm")
    earlier_reviews = _earlier_thresholds(earlier_review, len(earlier), champion_review, "review")

    from threatscope.api.verdicts import describe_checks
    from threatscope.core.files import write_atomically
    from threatscope.evaluation.ground_truth import load_truth
    from threatscope.release.gate.criteria import Criteria, read_criteria
    from threatscope.release.gate.results_files import ResultsFile, ResultsGate

    def champion_file(path: Path, its_alarm: float | None, its_review: float | None, prefix: str) -> ResultsFile:
        thresholds = {"alarm": its_alarm, "review": its_review}
        assumed = tuple(decision for decision, threshold in thresholds.items() if threshold is None)
        results = ResultsFile(
            path, alarm if its_alarm is None else its_alarm, review if its_review is None else its_review, assumed
        )
        _check_thresholds(results.alarm, results.review, prefix)
        return results

    champions = [champion_file(champion, champion_alarm, champion_review, "--champion-")] if champion else []
    champions += [
        champion_file(*values, "--earlier-") for values in zip(earlier, earlier_alarms, earlier_reviews, strict=True)
    ]
    criteria, context_in_params = read_criteria(params, model) if params else (Criteria(), [])
    labels, test = load_truth(truth, split, first_category, context or context_in_params, group, slices or [])
    outcome = ResultsGate(labels, test, ResultsFile(candidate, alarm, review), champions, criteria)
    if report:
        write_atomically(report, outcome.report().encode())
    if as_json:
        print_json(outcome.judgement.model_dump(mode="json"))
    else:
        print(f"Verdict: {outcome.judgement.verdict}{', on synthetic images' if test.info.synthetic else ''}.\n")
        print(as_text(describe_checks(outcome.judgement)))
    raise typer.Exit(0 if outcome.judgement.verdict == "pass" else 1)


def _earlier_thresholds(
    values: list[float] | None, files: int, of_champion: float | None, decision: str
) -> list[float | None]:
    """Return one threshold for each earlier champion. None means that it shares the candidate's.

    If the champion has a threshold of its own, then each earlier champion must be given one too.
    """
    if not values and of_champion is None:
        return [None] * files
    if len(values or []) != files:
        raise UsageError(
            f"There are {files} --earlier and {len(values or [])} --earlier-{decision}. "
            "Give each earlier champion the threshold that it was served at, in the same order."
        )
    return list(values or [])


def _check_thresholds(alarm: float, review: float, prefix: str) -> None:
    if not 0 <= review <= alarm <= 1:
        raise UsageError(
            f"{prefix}alarm is {alarm:g} and {prefix}review is {review:g}. "
            "Both should be from 0 to 1, and the review threshold no higher than the alarm's."
        )
