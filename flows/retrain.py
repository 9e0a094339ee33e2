"""Takes in new data, retrains what it changes, and runs the gate."""

from threatscope import PromotionResult
from threatscope.flows import Inbox, Pipeline, announce, open_cases, show_table, take_in, working_copy

# isort: split

from prefect import flow, get_run_logger, pause_flow_run
from prefect.input import RunInput

APPROVAL_SECONDS = 23 * 3600  # Then the next night's run asks again.


class Approval(RunInput):
    promote: bool = False
    approved_by: str = ""
    reason: str = ""


@flow
def retrain(inboxes: list[Inbox] | None = None, may_promote: list[str] | None = None, ask: bool = False) -> None:
    """A model that passes is promoted if `may_promote` names it, or if someone has asked for it in MLflow's UI.

    Otherwise, with `ask`, the run waits for approval.
    """
    with working_copy() as pipeline:
        for inbox in inboxes or []:
            take_in(pipeline, inbox)
        if not any(stage.startswith("train@") for stage in pipeline.reproduce()):
            get_run_logger().info("Nothing was trained.")

    waiting = []
    with working_copy() as pipeline:
        for case in open_cases(pipeline.project, may_promote or [], ask):
            result = gate(pipeline, case.version, reason=case.reason, dry_run=not case.may_promote)
            if ask and result.verdict == "pass" and not result.promoted:
                waiting.append(case)
            else:
                case.settle()
    for case in waiting:  # Outside the working copy, so that other runs go on meanwhile.
        question = Approval.with_initial_data(description=f"{case.version} has passed the gate. Promote it?")
        answer = pause_flow_run(question, timeout=APPROVAL_SECONDS, poll_interval=2, key=case.name)
        if answer.promote:
            reason = f"Approved by {answer.approved_by or 'someone'}. {answer.reason}".strip()
            with working_copy() as pipeline:
                gate(pipeline, case.version, reason=reason)
        case.settle()


def gate(pipeline: Pipeline, version: str, *, reason: str, dry_run: bool = False) -> PromotionResult:
    """Run the gate on a version and tell the team its verdict. A pass promotes it, unless this is a dry run."""
    result = pipeline.project.promote(version, reason=reason, dry_run=dry_run)
    get_run_logger().info(str(result))
    outcome = "promoted" if result.promoted else "not promoted"
    title = f"{result.model}/{result.version}: {result.verdict or 'the champion already'}, {outcome}"
    show_table(title, result.as_json()["checks"])
    lines = [f"{check.result}: {check.name}, {check.reason}" for check in result.checks]
    announce(title, "\n".join([title, *lines]))
    return result
