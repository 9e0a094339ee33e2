"""Searches a model's training settings with Optuna, on validation data only. Weak trials are pruned early."""

import logging
import shutil
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from threatscope.config.overrides import apply_overrides
from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import sqlite_uri
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError, TrainingDiverged, UsageError
from threatscope.core.files import read_json, write_json
from threatscope.pipeline.dvc import dvc
from threatscope.pipeline.installation import write_fingerprints
from threatscope.pipeline.stages import train
from threatscope.pipeline.studies.study import data_stages
from threatscope.pipeline.studies.tables import Changes
from threatscope.release.registry.runs import RunRecord, parent_run, sync_run
from threatscope.release.registry.store import Store
from threatscope.training.job import Epoch

logger = logging.getLogger(__name__)

DEFAULT_SPACE: dict[str, BaseDistribution] = {
    "lr": FloatDistribution(2e-4, 2e-2, log=True),
    "weight_decay": FloatDistribution(1e-4, 0.3, log=True),
}
UNPRUNED_TRIALS = 3


def distribution(values: list[Any], is_range: bool) -> BaseDistribution:
    """A range that spans a factor of ten or more is searched on a log scale."""
    if not is_range:
        return CategoricalDistribution(values)
    if len(values) != 2 or not all(type(value) in (int, float) for value in values) or values[0] >= values[1]:
        raise UsageError(f"A range is LOW..HIGH, such as 0.0001..0.01, but got {values}.")
    low, high = values
    return (IntDistribution if type(low) is type(high) is int else FloatDistribution)(
        low, high, log=0 < low <= high / 10
    )


def run_search(
    project: ProjectPaths, params: Params, model: str, space: dict[str, BaseDistribution], changes: Changes, trials: int
) -> dict[str, Any]:
    """Runs until the search has `trials` finished trials, so that asking again continues it."""
    base = apply_overrides(params.model(model).train.model_dump(exclude_unset=True), changes)
    settings = Train.parse(base, f"Search of {model}")
    if settings.devices > 1:
        raise UsageError(
            "A search prunes trials from inside their process, so it needs one device. Pass --set devices=1."
        )
    dvc(project, "repro", *data_stages([settings]))
    folder, store = project.study(f"search-{model}"), Store(project, params.tracking)
    write_fingerprints(project)  # Trials run in this process, and their checkpoints are named by its code.
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    search = optuna.create_study(
        storage=sqlite_uri(project.local / "searches.db"),
        # Other data, code or settings make another search.
        study_name=f"{train.job_for(store, model, settings).folder.name} {sorted(space.items())}",
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS),
        load_if_exists=True,
    )
    with store.translate_errors():
        parent = parent_run(store, f"search {model}")

    while len([trial for trial in search.trials if trial.state.is_finished()]) < trials:
        # Seeded by its number, so that a continued search does not draw its first trials again.
        search.sampler = optuna.samplers.TPESampler(seed=settings.seed + len(search.trials), n_startup_trials=5)
        trial = search.ask(space)
        own = Train.parse(apply_overrides(base, trial.params), f"Search of {model}")
        search.tell(trial, *_run_trial(store, trial, f"search-{model}/{trial.number}", own, parent))

    rows = [
        {"trial": one.number, "state": one.state.name.lower(), "val_map50": one.value, **one.params}
        for one in search.trials
    ]
    if not any(row["state"] == "complete" for row in rows):
        raise ThreatscopeError("Every trial diverged. Search lower learning rates.")
    result = {"model": model, "best": search.best_params, "val_map50": search.best_value, "trials": rows}
    write_json(folder / "results.json", result)
    with store.translate_errors():
        parent_run(store, f"search {model}", [folder / "results.json"])
    return result


def _run_trial(
    store: Store, trial: optuna.Trial, name: str, settings: Train, parent: str
) -> tuple[float | None, optuna.trial.TrialState]:
    def report(epoch: Epoch) -> None:
        trial.report(epoch["val_map50"], int(epoch["epoch"]))
        if trial.should_prune():
            raise optuna.TrialPruned

    job, states = train.job_for(store, name, settings), optuna.trial.TrialState
    outcome: tuple[float | None, optuna.trial.TrialState]
    try:
        record = train.run_job(store, job, job.folder / "result", {"mlflow.parentRunId": parent}, report)
        outcome, status = (record.results["best_val_map50"], states.COMPLETE), "FINISHED"
    except (optuna.TrialPruned, TrainingDiverged) as error:
        pruned = isinstance(error, optuna.TrialPruned)
        logger.info(f"{name}: pruned" if pruned else str(error))
        record = RunRecord.parse(read_json(job.folder / "run.json"), job.folder)
        outcome, status = (None, states.PRUNED if pruned else states.FAIL), "KILLED" if pruned else "FAILED"
    with store.translate_errors():
        sync_run(store, record, job.history(), status)
    shutil.rmtree(job.folder)
    return outcome
