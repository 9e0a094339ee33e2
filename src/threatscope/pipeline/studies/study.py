"""Runs a table over several seeds. A study is a small DVC pipeline of its own, so DVC caches and resumes it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from threatscope.config.overrides import apply_overrides
from threatscope.config.params import ModelSettings, Params
from threatscope.config.parts import locate_parts
from threatscope.config.paths import ProjectPaths
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.core.files import write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.pipeline.dvc import dvc
from threatscope.pipeline.pretrained_links import pretrained_weights_file
from threatscope.pipeline.stages.register import log_run
from threatscope.pipeline.studies.results import Row, summarise, write_results
from threatscope.pipeline.studies.tables import TABLES, Changes, Table, with_published_weights, without_backbone
from threatscope.pipeline.teaching_inputs import source_models, watch_inputs
from threatscope.pipeline.user_parts import write_parts_fingerprint
from threatscope.release.registry.runs import parent_run
from threatscope.release.registry.store import Store
from threatscope.training.recipes import make_plan

_BUDGET_KEYS = ("epochs", "steps", "minutes")


@dataclass(frozen=True)
class _Baseline:
    """The model that every row of a study starts from. `train` holds its training settings as they were given."""

    params: Params
    study: str
    model: str
    train: Changes
    folder: Path  # The project's, which holds the user's own parts.

    def settings(self, row: Changes, **further: Any) -> ModelSettings:
        """Return the model's settings with a row's changes, checked as params.yaml would be."""
        entry = self.params.model(self.model).model_dump(exclude_unset=True)
        entry["train"] = apply_overrides(self.train, row) | further
        document = self.params.model_dump(by_alias=True, exclude_unset=True) | {"models": {self.model: entry}}
        settings = Params.parse(document, f"Study {self.study}").models[self.model]
        locate_parts(settings, self.folder, f"Study {self.study}: models.{self.model}")
        return settings


def run_study(
    project: ProjectPaths,
    params: Params,
    name: str,
    model: str,
    table: Table,
    changes: Changes,
    seeds: int,
    reproduce: Callable[[list[str]], object] | None = None,
) -> list[Row]:
    """Run each row of `table` with `seeds` seeds, write and log the results, and return one summary for each row.

    Every row starts from `model`'s settings with `changes`. `reproduce` runs DVC targets, in place of `dvc repro`.
    """
    reproduce = reproduce or (lambda targets: dvc(project, "repro", *targets))
    train = params.model(model).train.model_dump(exclude_unset=True)
    if name in TABLES:
        train["paper"] = name.partition("-")[0]
    baseline = _Baseline(params, name, model, apply_overrides(train, changes), project.root)
    if name in TABLES:
        baseline, table = _fit_paper_table(baseline, table, changes)
    trials = _trial_targets(name, table, seeds)
    trainings = {row: baseline.settings(row_changes).train for row, row_changes in table.items()}
    _refuse_steps_that_are_off(params, trainings)

    reproduce(input_stages(params, [baseline.settings({}).train, *trainings.values()]))
    pipeline = _write_pipeline(project, baseline, table, trials)
    reproduce([project.relative(pipeline)])

    results = [summarise(row, [project.trial(target) for target in targets]) for row, targets in trials.items()]
    files = write_results(project.study(name), name, results)
    _log_study(Store(project, params.tracking), name, trials, files)
    return results


def input_stages(params: Params, trainings: Iterable[Train]) -> list[str]:
    """Return the DVC stages that make the tables, pixels, teachers and parent models which the trainings need."""
    stages: set[str] = set()
    for training in trainings:
        stages.update(f"{stage}@{training.dataset}" for stage in (training.data, "denoise"))
        stages.update(f"package@{source}" for source in source_models(params, training).values())
    return sorted(stages)


def _fit_paper_table(baseline: _Baseline, table: Table, changes: Changes) -> tuple[_Baseline, Table]:
    """Let a paper's rows, which name their networks, keep the model's size and only the switches in `changes`."""
    baseline = replace(baseline, train=without_backbone(baseline.train, changes))
    size = baseline.settings({}).train.architecture.size or None
    switches = apply_overrides({}, changes).get("switches", {})
    rows = {row: row_changes | {"switches": switches | row_changes["switches"]} for row, row_changes in table.items()}
    if baseline.train.get("weights") in ("coco", "imagenet"):
        rows = with_published_weights(rows)
    return replace(baseline, train=baseline.train | {"size": size}), rows


def _trial_targets(study: str, table: Table, seeds: int) -> dict[str, list[str]]:
    """Return each row's trials as STUDY/RUN, in the order of their seeds."""
    targets = {}
    rows_by_stage: dict[str, str] = {}
    for row in table:
        run = re.sub(r"[^A-Za-z0-9_.-]", "_", row)
        other_row = rows_by_stage.setdefault(_stage_name(run), row)
        if other_row != row:
            raise UsageError(f"The rows {other_row} and {row} would share one run. Put them in separate studies.")
        targets[row] = [f"{study}/{run}-seed{seed}" for seed in range(seeds)]
    return targets


def _stage_name(run: str) -> str:
    return run.replace(".", "_")  # DVC allows no dot in a stage's name.


def _write_pipeline(project: ProjectPaths, baseline: _Baseline, table: Table, trials: dict[str, list[str]]) -> Path:
    """Write each trial's settings, and the study's dvc.yaml, whose path is returned."""
    varies_budget = any(key in row_changes for row_changes in table.values() for key in _BUDGET_KEYS)
    budget = {} if varies_budget else _equal_steps(project, baseline.settings({}).train)
    # All rows run in one way, and a user's own network cannot run in PyTorch.
    needs_graphs = any(baseline.settings(row_changes).train.architecture.code for row_changes in table.values())
    stages = {}
    for row, row_changes in table.items():
        first_seed = baseline.settings(row_changes).train.seed
        for seed, target in enumerate(trials[row], start=first_seed):
            trial = baseline.settings(row_changes, seed=seed, **budget)
            values = trial.model_dump(exclude_unset=True)
            if needs_graphs and trial.package.runtime == "auto":
                values["package"]["runtime"] = "openvino"
            write_json(project.trial_settings(target), values)
            write_parts_fingerprint(project.trial_parts_fingerprint(target), trial)
            stages[_stage_name(target.partition("/")[2])] = _trial_stage(project, baseline.params, target, trial.train)
    pipeline = project.study(baseline.study) / "dvc.yaml"
    YAML().dump({"stages": stages}, pipeline)
    return pipeline


def _log_study(store: Store, name: str, trials: dict[str, list[str]], files: list[Path]) -> None:
    """Log the trials in MLflow as children of one run, which holds `files`, and delete their checkpoints."""
    with store.translate_errors():
        parent = parent_run(store, f"study {name}", files)
        for row, targets in trials.items():
            for target in targets:
                folders = store.project.trial(target)
                log_run(store, folders, {"mlflow.parentRunId": parent, "row": row})
                store.project.drop_checkpoint(folders)


def _refuse_steps_that_are_off(params: Params, rows: dict[str, Train]) -> None:
    """Raise if a row tests a step that its dataset has switched off. That would suggest that the step does nothing."""
    if len({training.data for training in rows.values()}) == 1:
        return
    for row, training in rows.items():
        dataset = params.datasets[training.dataset]
        step = training.data
        if (step == "balance" and not dataset.balance.enabled) or (step == "bootstrap" and not dataset.bootstrap.alpha):
            raise ThreatscopeError(
                f"The row {row} needs {step}, which is off. Turn it on in datasets.{training.dataset}.{step}."
            )


def _equal_steps(project: ProjectPaths, base: Train) -> Changes:
    """Return the changes that give every row as many steps as the base model's budget of epochs would take.

    Rows differ in the length of an epoch, so equal epochs would not be an equal budget.
    """
    training = Dataset.load(project.derived(base.dataset, base.data)).in_split("train")
    planned = make_plan(base, training, Shards(project.derived(base.dataset, base.pixels)))
    if planned.steps:
        return {"epochs": None, "minutes": None}
    if planned.minutes or not planned.epochs:
        return {}
    return {"epochs": None, "steps": planned.epochs * planned.epoch_steps}


def _trial_stage(project: ProjectPaths, params: Params, target: str, train: Train) -> dict[str, Any]:
    """Return one trial's entry in the study's dvc.yaml."""
    data = sorted({project.derived(train.dataset, step) for step in (train.data, train.pixels, "split", "original")})
    dependencies = [project.fingerprint("trial"), project.trial_settings(target), *data]
    dependencies.append(project.trial_parts_fingerprint(target))
    if pretrained := pretrained_weights_file(project, train):
        dependencies.append(pretrained)
    if train.teacher or train.unlabelled:
        dependencies += watch_inputs(project, params, target, train)
    return {
        "cmd": f"threatscope stage trial {target}",
        "wdir": "../..",
        "meta": {"pool": "gpu"},
        "deps": [project.relative(path) if path.is_relative_to(project.root) else str(path) for path in dependencies],
        "outs": [project.relative(project.trial(target).run.parent)],
    }
