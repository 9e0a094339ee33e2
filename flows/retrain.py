"""Takes in new data, retrains what it changes, and runs the gate."""

from typing import Any, Literal

from threatscope.core.settings import Name
from threatscope.orchestration.events import announce
from threatscope.orchestration.pipeline import Pipeline
from threatscope.orchestration.summary import show_table
from threatscope.orchestration.verdicts import open_cases
from threatscope.orchestration.working_copy import working_copy
from threatscope.pipeline.project.inbox import inbox_fingerprint, record_added, refuse_replacing_sample, was_added

# isort: split

from prefect import flow, get_run_logger, pause_flow_run
from prefect.input import RunInput
from pydantic import BaseModel

APPROVAL_SECONDS = 23 * 3600  # Then the next night's run asks again.


class Inbox(BaseModel, extra="forbid"):
    """A folder or an s3:// prefix, with the options of `threatscope add` that may differ between deliveries."""

    dataset: Name
    source: str
    format: str | None = None
    table: str | None = None
    unlabelled: Literal["set-aside", "clean"] | None = None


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
            verdict = gate(pipeline, case.version, f"--reason={case.reason}" if case.may_promote else "--dry-run")
            if ask and verdict["verdict"] == "pass" and not verdict["promoted"]:
                waiting.append(case)
            else:
                case.settle()
    for case in waiting:  # Outside the working copy, so that other runs go on meanwhile.
        question = Approval.with_initial_data(description=f"{case.version} has passed the gate. Promote it?")
        answer = pause_flow_run(question, timeout=APPROVAL_SECONDS, poll_interval=2, key=case.name)
        if answer.promote:
            reason = f"Approved by {answer.approved_by or 'someone'}. {answer.reason}".strip()
            with working_copy() as pipeline:
                gate(pipeline, case.version, f"--reason={reason}")
        case.settle()


def take_in(pipeline: Pipeline, inbox: Inbox) -> None:
    if (mark := inbox_fingerprint(inbox.source)) and not was_added(pipeline.project, inbox.dataset, mark):
        refuse_replacing_sample(pipeline.project, inbox.dataset)
        options = inbox.model_dump(exclude={"dataset", "source"}, exclude_none=True)
        pipeline.threatscope("add", inbox.dataset, inbox.source, *(f"--{key}={own}" for key, own in options.items()))
        record_added(pipeline.project, inbox.dataset, mark)


def gate(pipeline: Pipeline, model: str, option: str) -> dict[str, Any]:
    verdict = pipeline.json_of("promote", model, option)
    outcome = "promoted" if verdict["promoted"] else "not promoted"
    title = f"{verdict['model']}/{verdict['version']}: {verdict['verdict'] or 'the champion already'}, {outcome}"
    show_table(title, verdict["checks"])
    announce(
        title, "\n".join([title, *(f"{one['result']}: {one['name']}, {one['reason']}" for one in verdict["checks"])])
    )
    return verdict
