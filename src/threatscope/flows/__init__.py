"""What a project's Prefect flows are built from. docs/team.md is the guide to these names.

A project holds its own copies of flows/ and prefect.yaml, and its team edits them. So the names in `__all__` keep
their meaning from one release to the next. The modules that define them may move.
"""

from threatscope.flows.drift import DriftReport, drift_at_server, drift_in_sources
from threatscope.flows.inboxes import Inbox, take_in
from threatscope.flows.pipeline import Pipeline, open_cases, working_copy
from threatscope.flows.studies import run_study
from threatscope.orchestration.cases import Case
from threatscope.orchestration.events import announce
from threatscope.orchestration.origin import deployed_from
from threatscope.orchestration.summary import show_table
from threatscope.orchestration.worker import run_stage

__all__ = [
    "Case",
    "DriftReport",
    "Inbox",
    "Pipeline",
    "announce",
    "deployed_from",
    "drift_at_server",
    "drift_in_sources",
    "open_cases",
    "run_stage",
    "run_study",
    "show_table",
    "take_in",
    "working_copy",
]
