"""Searches a model's training settings with Optuna, on validation data only. Weak trials are pruned early."""

import logging
import shutil
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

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
from threatscope.pipeline.studies.study import input_stages
from threatscope.pipeline.studies.tables import Changes
from threatscope.release.registry.runs import RunRecord, parent_run, sync_run
from threatscope.release.registry.store import Store
from threatscope.training.job import Epoch

logger = logging.getLogger(__name__)

DEFAULT_SPACE: dict[str, BaseDistribution] = {
    "lr": FloatDistribution(2e-4, 2e-2, log=True),
    "weight_decay": FloatDistribution(1e-4, 0.3, log=True),
}
UNPRUNED_TRIALS = 3  # The first trials run to their end, and give the median that later ones must reach.
_RANDOM_TRIALS = 5  # The sampler draws this many at random before it learns from their results.
_MLFLOW_STATUS = {TrialState.COMPLETE: "FINISHED", TrialState.PRUNED: "KILLED", TrialState.FAIL: "FAILED"}


def distribution(values: list[Any], is_range: bool) -> BaseDistribution:
    """Return the distribution of a setting: a choice among `values`, or the range between two of them.

    A range that spans a factor of ten or more is searched on a log scale.
    """
    if not is_range:
        return CategoricalDistribution(values)
    if len(values) != 2 or not all(type(value) in (int, float) for value in values) or values[0] >= values[1]:
        raise UsageError(f"A range is LOW..HIGH, such as 0.0001..0.01, but got {values}.")
    low, high = values
    is_logarithmic = 0 < low <= high / 10
    if isinstance(low, int) and isinstance(high, int):
        return IntDistribution(low, high, log=is_logarithmic)
    return FloatDistribution(low, high, log=is_logarithmic)


def run_search(
    project: ProjectPaths, params: Params, model: str, space: dict[str, BaseDistribution], changes: Changes, trials: int
) -> dict[str, Any]:
    """Search `space` until there are `trials` finished trials. Return all trials, and the best one's settings.

    Asking again for more trials continues the search.
    """
    base = apply_overrides(params.model(model).train.model_dump(exclude_unset=True), changes)
    settings = Train.parse(base, f"Search of {model}")
    if settings.devices > 1:
        raise UsageError(
            "A search prunes trials from inside their process, so it needs one device. Pass --set devices=1."
        )
    dvc(project, "repro", *input_stages(params, [settings]))
    folder = project.study(f"search-{model}")
    store = Store(project, params.tracking)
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

    while sum(trial.state.is_finished() for trial in search.trials) < trials:
        # Seeded by its number, so that a continued search does not draw its first trials again.
        search.sampler = optuna.samplers.TPESampler(
            seed=settings.seed + len(search.trials), n_startup_trials=_RANDOM_TRIALS
        )
        trial = search.ask(space)
        trial_settings = Train.parse(apply_overrides(base, trial.params), f"Search of {model}")
        val_map50, state = _run_trial(store, trial, f"search-{model}/{trial.number}", trial_settings, parent)
        search.tell(trial, val_map50, state)

    rows = [
        {"trial": trial.number, "state": trial.state.name.lower(), "val_map50": trial.value, **trial.params}
        for trial in search.trials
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
) -> tuple[float | None, TrialState]:
    """Train one trial, and log it in MLflow. Return its best validation mAP50, if it ran to its end, and its state."""

    def report(epoch: Epoch) -> None:
        trial.report(epoch["val_map50"], int(epoch["epoch"]))
        if trial.should_prune():
            raise optuna.TrialPruned

    job = train.job_for(store, name, settings)
    val_map50 = None
    try:
        record = train.run_job(store, job, job.folder / "result", {"mlflow.parentRunId": parent}, report)
        val_map50 = record.results["best_val_map50"]
        state = TrialState.COMPLETE
    except (optuna.TrialPruned, TrainingDiverged) as error:
        state = TrialState.PRUNED if isinstance(error, optuna.TrialPruned) else TrialState.FAIL
        logger.info(f"{name}: pruned" if state == TrialState.PRUNED else str(error))
        record = RunRecord.parse(read_json(job.folder / "run.json"), job.folder)
    with store.translate_errors():
        sync_run(store, record, job.history(), _MLFLOW_STATUS[state])
    shutil.rmtree(job.folder)
    return val_map50, state
