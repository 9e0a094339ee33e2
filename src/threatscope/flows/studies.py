"""Runs a study from a flow, with its trainings side by side on the GPU pool."""

from collections.abc import Mapping, Sequence
from typing import Any

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.flows.pipeline import Pipeline


def run_study(
    pipeline: Pipeline,
    name: str,
    *,
    model: str | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    changes: Mapping[str, Any] | None = None,
    seeds: int = 3,
) -> list[dict[str, Any]]:
    """Run a study as `threatscope study` does, and return its results as rows for `show_table`.

    `name` is one of the papers' tables, or a name for your own grid. For a grid, `vary` gives the values to try for
    each `train` setting. Every row starts from the settings of `model` with `changes`, and is trained `seeds` times.
    """
    from threatscope.pipeline.studies import study
    from threatscope.pipeline.studies.results import results_table
    from threatscope.pipeline.studies.tables import choose_table

    paths = ProjectPaths(pipeline.project.root)
    params = load_params(paths.params)
    grid = {setting: list(values) for setting, values in (vary or {}).items()}
    table, model = choose_table(name, model, grid, params.models)
    results = study.run_study(paths, params, name, model, table, dict(changes or {}), seeds, pipeline.reproduce)
    headings, rows = results_table(results)
    return [dict(zip(headings, row, strict=True)) for row in rows]
