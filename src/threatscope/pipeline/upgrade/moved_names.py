"""The names that the flows of version 0.1.0 used, and what takes their place in the public API."""

REMOVED_PACKAGE = "threatscope.team"

# Each replacement is called in the same way as the old name.
MOVED_NAMES = {
    "threatscope.api.Detector": "threatscope.Detector",
    "threatscope.errors.ThreatscopeError": "threatscope.ThreatscopeError",
    "threatscope.errors.UsageError": "threatscope.UsageError",
    "threatscope.team.events.announce": "threatscope.flows.announce",
    "threatscope.team.git.deployed_from": "threatscope.flows.deployed_from",
    "threatscope.team.pipeline.Pipeline": "threatscope.flows.Pipeline",
    "threatscope.team.summary.show_table": "threatscope.flows.show_table",
    "threatscope.team.verdicts.open_cases": "threatscope.flows.open_cases",
    "threatscope.team.worker.run_stage": "threatscope.flows.run_stage",
    "threatscope.team.working_copy.working_copy": "threatscope.flows.working_copy",
}

# The attributes of `Pipeline` that have no replacement with the same call, and what to do instead.
REMOVED_FROM_PIPELINE = {
    "bucket": "`pipeline.reproduce` pulls and pushes the data.",
    "json_of": "Call the method of `pipeline.project`, such as `promote`, and use its result.",
    "threatscope": "Call the method of `pipeline.project`, such as `add`.",
    "transfer": "`pipeline.reproduce` pulls and pushes the data.",
}
# `pipeline.project` was the project's paths, and is a `threatscope.Project`.
REMOVED_FROM_PROJECT = (
    "checkpoints", "commit", "database", "derived", "git", "ledger", "local", "main", "model", "raw", "releases",
    "show", "study", "trial",
)  # fmt: skip
