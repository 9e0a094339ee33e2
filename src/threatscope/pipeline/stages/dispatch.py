"""Runs a stage by its name, after checking all of params.yaml."""

from importlib import import_module

from threatscope.config.params import ModelSettings, Params, load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import UsageError, format_list
from threatscope.pipeline.fingerprints.stages import STAGES
from threatscope.pipeline.installation import write_fingerprints
from threatscope.pipeline.pretrained_links import link_pretrained_weights
from threatscope.pipeline.project.gitignore import ignore_outputs, untrack_outputs
from threatscope.pipeline.project.transaction import stage_running


def run_stage(project: ProjectPaths, stage: str, target: str = "") -> None:
    if stage not in ("prepare", *STAGES):
        raise UsageError(f"There is no stage {stage!r}. The stages are {format_list(('prepare', *STAGES), 20)}.")
    with stage_running(project):
        ignore_outputs(project)
        untrack_outputs(project)
        _run(project, stage, target)


def _run(project: ProjectPaths, stage: str, target: str) -> None:
    params = load_params(project.params)
    # Every stage does this, so that DVC never records a result under the hash of other code.
    write_fingerprints(project)
    if stage == "prepare":
        _prepare(project, params)
        return
    if stage in ("train", "evaluate"):  # Not inside `train`, whose result does not depend on the gate.
        model = params.model(target)
        _check_gate(project, target, model, model.train.data if stage == "train" else "split")
    # Imported by name, because each stage's libraries take seconds to load.
    import_module(f"threatscope.pipeline.stages.{stage}").run(project, params, target)


def _check_gate(project: ProjectPaths, name: str, model: ModelSettings, table: str) -> None:
    """`table` is one that the stage depends on, so a worker has it too."""
    from threatscope.datasets.dataset import Dataset
    from threatscope.pipeline.stages.gate_names import check_gate_names

    check_gate_names(name, model.gate, Dataset.load(project.derived(model.train.dataset, table)))


def _prepare(project: ProjectPaths, params: Params) -> None:
    link_pretrained_weights(project, {name: model.train for name, model in params.models.items()})
    if given := [
        one
        for dataset in params.datasets.values()
        for one in dataset.validation.expectations + dataset.split.expectations
    ]:
        from threatscope.datasets.validation.expectations import check_expectation

        for expectation in given:
            check_expectation(expectation)
