"""What flows announce, and the automations that answer: ending a dead run, and notifying the team."""

from datetime import timedelta
from uuid import UUID

from prefect.client.schemas.objects import StateType
from prefect.events import emit_event
from prefect.events.actions import ChangeFlowRunState, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

NEWS = "threatscope.news"
HEARTBEAT_AUTOMATION = "threatscope: end runs whose worker died"
SILENCE = timedelta(seconds=90)  # Three heartbeats, at the rate that prefect.yaml sets.
# Other flows on the server may beat more slowly.
_OURS = {"prefect.resource.id": "prefect.tag.threatscope", "prefect.resource.role": "tag"}
_RUNS = {"prefect.resource.id": "prefect.flow-run.*"}


def announce(subject: str, body: str) -> None:
    emit_event(NEWS, {"prefect.resource.id": "threatscope"}, payload={"subject": subject, "body": body})


def automations(notification_block: UUID | None) -> list[AutomationCore]:
    silent = EventTrigger(
        after={"prefect.flow-run.heartbeat"},
        expect={"prefect.flow-run.*"},
        match=_RUNS,
        match_related=_OURS,
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        threshold=1,
        within=SILENCE,
    )
    crash = ChangeFlowRunState(state=StateType.CRASHED, message="Its worker stopped sending heartbeats.")
    wanted = [AutomationCore(name=HEARTBEAT_AUTOMATION, trigger=silent, actions=[crash])]
    if notification_block is None:
        return wanted
    failed = EventTrigger(
        expect={"prefect.flow-run.Failed", "prefect.flow-run.Crashed"}, match=_RUNS, match_related=_OURS
    )
    notices = {
        "failures": (
            failed,
            "{{ flow.name }}: {{ flow_run.state.name }}",
            "{{ flow_run.name }}: {{ flow_run.state.message }}",
        ),
        "verdicts and drift": (EventTrigger(expect={NEWS}), "{{ event.payload.subject }}", "{{ event.payload.body }}"),
    }
    for name, (trigger, subject, body) in notices.items():
        notify = SendNotification(block_document_id=notification_block, subject=subject, body=body)
        wanted.append(AutomationCore(name=f"threatscope: notify of {name}", trigger=trigger, actions=[notify]))
    return wanted
