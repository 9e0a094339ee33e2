"""Runs a stage by its name, after the checks that all stages share."""

from importlib import import_module

from threatscope.config.params import Params, load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import UsageError, format_list
from threatscope.pipeline.fingerprints.stages import STAGES
from threatscope.pipeline.installation import write_fingerprints
from threatscope.pipeline.project.gitignore import ignore_outputs, untrack_outputs
from threatscope.pipeline.project.transaction import stage_running
from threatscope.pipeline.teaching_inputs import require_current_sources, watch_model
from threatscope.pipeline.user_parts import write_parts_fingerprint

ALL_STAGES = ("prepare", *STAGES)


def run_stage(project: ProjectPaths, stage: str, target: str = "") -> None:
    """Check params.yaml, and run one stage for `target`, which is a dataset, a model or a study's run."""
    if stage not in ALL_STAGES:
        raise UsageError(f"There is no stage {stage!r}. The stages are {format_list(ALL_STAGES, len(ALL_STAGES))}.")
    with stage_running(project):
        ignore_outputs(project)
        untrack_outputs(project)
        params = load_params(project.params)
        # Every stage does this, so that DVC never records a result under the fingerprint of other code.
        write_fingerprints(project)
        if stage in ("train", "evaluate"):
            model = params.model(target)
            section = model.train if stage == "train" else model.evaluate
            write_parts_fingerprint(project.parts_fingerprint(target, stage), section)
            _check_gate_names(project, params, stage, target)
        if stage == "train":
            require_current_sources(project, params, target)
            watch_model(project, params, target)
        # Imported by name, because each stage's libraries take seconds to load.
        import_module(f"threatscope.pipeline.stages.{stage}").run(project, params, target)


def _check_gate_names(project: ProjectPaths, params: Params, stage: str, name: str) -> None:
    """Check the names in a model's gate. This is outside the stages, so that no change to the gate's code retrains."""
    from threatscope.datasets.dataset import Dataset
    from threatscope.pipeline.stages.gate_names import check_gate_names

    model = params.model(name)
    table = model.train.data if stage == "train" else "split"  # One that the stage depends on, so a worker has it.
    check_gate_names(name, model.gate, Dataset.load(project.derived(model.train.dataset, table)))
