"""Notifications and heartbeats: the events that flows send to Prefect, and the automations that react to them."""

from datetime import timedelta
from uuid import UUID

from prefect.client.schemas.objects import StateType
from prefect.events import emit_event
from prefect.events.actions import ChangeFlowRunState, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

NEWS_EVENT = "threatscope.news"
HEARTBEAT_AUTOMATION = "threatscope: end runs whose worker died"
HEARTBEAT_TIMEOUT = timedelta(seconds=90)  # Three heartbeats, at the rate that prefect.yaml sets.
_FLOW_RUNS = {"prefect.resource.id": "prefect.flow-run.*"}
# The automations watch only runs with our tag. Other flows on the server may send heartbeats less often.
_WITH_OUR_TAG = {"prefect.resource.id": "prefect.tag.threatscope", "prefect.resource.role": "tag"}


def announce(subject: str, body: str) -> None:
    """Send a message to the team, through the notification block that was given to `team setup --notify`.

    Without such a block, the message only appears among the events in Prefect's UI.
    """
    emit_event(NEWS_EVENT, {"prefect.resource.id": "threatscope"}, payload={"subject": subject, "body": body})


def team_automations(notification_block: UUID | None) -> list[AutomationCore]:
    """Return the automation that ends dead runs and, if there is a block to notify, those for failures and news."""
    automations = [_crash_without_heartbeat()]
    if notification_block is not None:
        automations += [_notify_of_failures(notification_block), _notify_of_news(notification_block)]
    return automations


def _crash_without_heartbeat() -> AutomationCore:
    """Without this, a run whose worker was killed would stay `Running`, and hold its place in the pool."""
    trigger = EventTrigger(
        after={"prefect.flow-run.heartbeat"},
        expect={"prefect.flow-run.*"},
        match=_FLOW_RUNS,
        match_related=_WITH_OUR_TAG,
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        threshold=1,
        within=HEARTBEAT_TIMEOUT,
    )
    crash = ChangeFlowRunState(state=StateType.CRASHED, message="Its worker stopped sending heartbeats.")
    return AutomationCore(name=HEARTBEAT_AUTOMATION, trigger=trigger, actions=[crash])


def _notify_of_failures(block: UUID) -> AutomationCore:
    trigger = EventTrigger(
        expect={"prefect.flow-run.Failed", "prefect.flow-run.Crashed"}, match=_FLOW_RUNS, match_related=_WITH_OUR_TAG
    )
    notify = SendNotification(
        block_document_id=block,
        subject="{{ flow.name }}: {{ flow_run.state.name }}",
        body="{{ flow_run.name }}: {{ flow_run.state.message }}",
    )
    return AutomationCore(name="threatscope: notify of failures", trigger=trigger, actions=[notify])


def _notify_of_news(block: UUID) -> AutomationCore:
    trigger = EventTrigger(expect={NEWS_EVENT})
    notify = SendNotification(
        block_document_id=block, subject="{{ event.payload.subject }}", body="{{ event.payload.body }}"
    )
    return AutomationCore(name="threatscope: notify of verdicts and drift", trigger=trigger, actions=[notify])
