"""Runs a stage by its name, after checking all of params.yaml."""

from importlib import import_module

from threatscope.config.params import Params, load_params
from threatscope.errors import UsageError, listing
from threatscope.project.layout import Project
from threatscope.project.stamps import STAGES, link_donors, write_stamps

# The section of a dataset's entry that each of its stages gets.
DATASET_SECTIONS = {
    "ingest": "ingest",
    "validate": "validation",
    "split": "split",
    "balance": "balance",
    "bootstrap": "bootstrap",
    "denoise": "denoise",
    "report": "denoise",
}


def run_stage(project: Project, stage: str, target: str = "") -> None:
    if stage not in ("prepare", *STAGES):
        raise UsageError(f"There is no stage {stage!r}. The stages are {listing(('prepare', *STAGES), 20)}.")
    params = load_params(project.params)
    # Every stage does this, so that DVC never records a result under the hash of other code.
    write_stamps(project)
    if stage == "prepare":
        _prepare(project, params)
        return
    # Imported by name, because each stage's libraries take seconds to load.
    module = import_module(f"threatscope.stages.{stage}")
    if stage in DATASET_SECTIONS:
        module.run(project, target, getattr(params.dataset(target), DATASET_SECTIONS[stage]))
    elif stage == "register":
        module.run(project, params)
    elif stage == "trial":
        module.run(project, target, params.tracking)
    else:
        model, folders = params.model(target), project.model(target)
        if stage == "train":
            module.run(project, folders, model.train, params.tracking)
        elif stage == "package":
            module.run(project, folders, model.train.dataset, model.package)
            project.drop_checkpoint(folders)
        else:
            module.run(project, folders, model.train.dataset, model.evaluate)


def _prepare(project: Project, params: Params) -> None:
    link_donors(project, {name: model.train for name, model in params.models.items()})
    if given := [
        one
        for dataset in params.datasets.values()
        for one in dataset.validation.expectations + dataset.split.expectations
    ]:
        from threatscope.data.expectations import Rule, build

        for expectation in given:
            build(Rule.of_user(expectation))
