"""Where a stage's fingerprint stops: the uses of code that cannot change the stage's result.

Each boundary names the code that uses, and the code that is used. Whatever is not named here counts, so a name that
has gone out of date costs only needless reruns. What a module does on import counts on either side of a boundary.
"""

from collections.abc import Collection, Mapping, Sequence

from threatscope.pipeline.fingerprints.sources import Symbol

# For a module or a top-level definition, those whose use there is left out. Names start below `threatscope`.
Boundaries = Mapping[str, Sequence[str]]

# What is done around every stage and gives it nothing: locks, git's ignore files, fingerprints, and a check that can
# only refuse. The stage's own module is an entry point, so the import of all stages by name is left out too.
AROUND_STAGES: Boundaries = {
    "pipeline.stages.dispatch.run_stage": (
        "pipeline.stages.dispatch.ALL_STAGES",
        "pipeline.stages.dispatch._check_gate_names",
        "pipeline.installation.write_fingerprints",
        "pipeline.user_parts.write_parts_fingerprint",
        "pipeline.teaching_inputs",
        "pipeline.project.gitignore",
        "pipeline.project.transaction",
    ),
    "training.starting_point": ("models.backbone_check.check_backbone_exports",),
}
# These hold for every stage but `register`, whose work the registry is.
REGISTRY: Boundaries = {
    # Logging a run does not change its weights. Which version a parent model's name stands for is no dependency of
    # the stage, or each promotion would retrain, so neither is the code that looks it up. Saving its weights counts.
    "pipeline.stages.train": (
        "release.registry.runs.log_in_background",
        "release.registry.store.Store",
        "release.audit_log.record.Record",
        "runtime.record.history.champion",
    ),
    # A stage loads a bundle by its folder, and never by a model's name or from a lane.
    "runtime.model_lookup": ("runtime.full_install.MODEL_RESOLVER", "runtime.lane"),
    # A stage's report has no verdict.
    "release.gate.report.bundle_report": ("release.gate.report.verdict_sections",),
}
# The classes that hold sections of params.yaml, and those sections. A stage depends only on the ones that it reads.
SECTIONS: Boundaries = {
    "config.params.Params": (
        "config.datasets.DatasetSettings",
        "config.params.ModelSettings",
        "config.tracking.Tracking",
    ),
    "config.datasets.DatasetSettings": (
        "config.datasets.Ingest",
        "config.datasets.Validate",
        "config.datasets.Split",
        "config.datasets.Balance",
        "config.datasets.Bootstrap",
        "config.datasets.Denoise",
    ),
    "config.params.ModelSettings": (
        "config.training.Train",
        "config.package.Package",
        "config.evaluation.Evaluate",
        "config.gate.Gate",
    ),
}


class StageBoundaries:
    """The boundaries of one stage. `settings` are the classes that its `SETTINGS` names."""

    def __init__(self, stage: str, settings: Collection[Symbol]) -> None:
        unread = _unread_sections("config.params.Params", {_name_of(symbol) for symbol in settings})
        self._boundaries = {**AROUND_STAGES, **unread, **(REGISTRY if stage != "register" else {})}

    def is_left_out(self, user: Symbol, used: Symbol) -> bool:
        """Say whether the use of `used` in the definition `user` is left out of the stage's fingerprint."""
        if _name_of(user) in AROUND_STAGES and not used.name and _is_within(used, "pipeline.stages"):
            return True
        names = [*self._boundaries.get(_name_of(user), ()), *self._boundaries.get(_name_of(Symbol(user.module)), ())]
        return any(_is_within(used, name) for name in names)


def _unread_sections(holder: str, read: set[str]) -> dict[str, Sequence[str]]:
    """Return, for `holder` and the classes below it, the sections that neither are in `read` nor hold one that is."""
    if holder in read or holder not in SECTIONS:
        return {}
    unread: dict[str, Sequence[str]] = {}
    unread[holder] = [section for section in SECTIONS[holder] if read.isdisjoint([section, *SECTIONS.get(section, ())])]
    for section in SECTIONS[holder]:
        unread |= _unread_sections(section, read)
    return unread


def _name_of(symbol: Symbol) -> str:
    return ".".join(filter(None, symbol)).removeprefix("threatscope.")


def _is_within(symbol: Symbol, name: str) -> bool:
    return f"{_name_of(symbol)}.".startswith(f"{name}.")
