"""Runs a table over several seeds. A study is a small DVC pipeline of its own, so DVC caches and resumes it."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from ruamel.yaml import YAML

from threatscope.config.overrides import apply_overrides
from threatscope.config.params import ModelSettings, Params
from threatscope.config.paths import ProjectPaths
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.pipeline.dvc import dvc
from threatscope.pipeline.pretrained_links import pretrained_weights_file
from threatscope.pipeline.stages.register import log_run
from threatscope.pipeline.studies.results import Row, summarise, write_results
from threatscope.pipeline.studies.tables import TABLES, Changes, Table
from threatscope.release.registry.runs import parent_run
from threatscope.release.registry.store import Store
from threatscope.training.recipes import make_plan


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
    """Every row starts from `model`'s settings with `changes`. `reproduce` stands in for `dvc repro`."""
    reproduce = reproduce or (lambda targets: dvc(project, "repro", *targets))
    entry = params.model(model).model_dump(exclude_unset=True)
    base = apply_overrides(entry["train"] | ({"paper": name.partition("-")[0]} if name in TABLES else {}), changes)

    def settings(row: Changes, **more: Any) -> ModelSettings:
        """Checked as params.yaml would be."""
        models = {model: entry | {"train": apply_overrides(base, row) | more}}
        return Params.parse(
            params.model_dump(by_alias=True, exclude_unset=True) | {"models": models}, f"Study {name}"
        ).models[model]

    if name in TABLES:
        # A paper's rows name their networks: they keep the model's size, and only the switches given for the study.
        base["size"] = settings({}).train.architecture.size
        switches = apply_overrides({}, changes).get("switches", {})
        table = {row: own | {"switches": switches | own["switches"]} for row, own in table.items()}
    rows = {row: settings(own).train for row, own in table.items()}
    _refuse_idle_steps(params, rows)
    reproduce(data_stages([settings({}).train, *rows.values()]))
    varied = any(key in own for own in table.values() for key in ("epochs", "steps", "minutes"))
    budget = {} if varied else _equal_steps(project, settings({}).train)

    trials, stages = {}, {}
    for row, own in table.items():
        trials[row] = [f"{name}/{re.sub(r'[^A-Za-z0-9_.-]', '_', row)}-seed{seed}" for seed in range(seeds)]
        for seed, target in enumerate(trials[row]):
            trial = settings(own, seed=rows[row].seed + seed, **budget)
            write_json(project.trial_settings(target), trial.model_dump(exclude_unset=True))
            stages[target.partition("/")[2].replace(".", "_")] = _stage(project, target, trial.train)
    pipeline = project.study(name) / "dvc.yaml"
    YAML().dump({"stages": stages}, pipeline)
    reproduce([project.relative(pipeline)])

    results = [summarise(row, [project.trial(target) for target in targets]) for row, targets in trials.items()]
    files = write_results(project.study(name), name, results)
    store = Store(project, params.tracking)
    with store.translate_errors():
        parent = parent_run(store, f"study {name}", files)
        for row, targets in trials.items():
            for target in targets:
                log_run(store, project.trial(target), {"mlflow.parentRunId": parent, "row": row})
                project.drop_checkpoint(project.trial(target))
    return results


def data_stages(trainings: Iterable[Train]) -> list[str]:
    return sorted({f"{stage}@{own.dataset}" for own in trainings for stage in (own.data, "denoise")})


def _refuse_idle_steps(params: Params, rows: dict[str, Train]) -> None:
    """A row with a step that its dataset has switched off would pass for evidence that the step does nothing."""
    if len({own.data for own in rows.values()}) == 1:
        return
    for row, own in rows.items():
        dataset = params.datasets[own.dataset]
        if not {"balance": dataset.balance.enabled, "bootstrap": dataset.bootstrap.alpha}.get(own.data, True):
            raise ThreatscopeError(
                f"The row {row} needs {own.data}, which is off. Turn it on in datasets.{own.dataset}.{own.data}."
            )


def _equal_steps(project: ProjectPaths, base: Train) -> Changes:
    """Rows differ in the length of an epoch, so a budget of epochs becomes that many of the base model's steps."""
    training = Dataset.load(project.derived(base.dataset, base.data)).in_split("train")
    planned = make_plan(base, training, Shards(project.derived(base.dataset, base.pixels)))
    if planned.steps:
        return {"epochs": None, "minutes": None}
    if planned.minutes or not planned.epochs:
        return {}
    return {"epochs": None, "steps": planned.epochs * planned.epoch_steps}


def _stage(project: ProjectPaths, target: str, train: Train) -> dict[str, Any]:
    data = sorted({project.derived(train.dataset, step) for step in (train.data, train.pixels, "split", "original")})
    donor = pretrained_weights_file(project, train)
    return {
        "cmd": f"threatscope stage trial {target}",
        "wdir": "../..",
        "meta": {"pool": "gpu"},
        "deps": [
            project.relative(path) for path in (project.fingerprint("trial"), project.trial_settings(target), *data)
        ]
        + ([project.relative(donor) if donor.is_relative_to(project.root) else str(donor)] if donor else []),
        "outs": [project.relative(project.trial(target).run.parent)],
    }
