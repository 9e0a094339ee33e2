"""A study, with its runs side by side on the GPU pool."""

from typing import Any

from threatscope.config.params import load_params
from threatscope.orchestration.summary import show_table
from threatscope.orchestration.working_copy import working_copy

# isort: split

from prefect import flow


@flow
def study(
    name: str,
    model: str | None = None,
    vary: dict[str, list[Any]] | None = None,
    changes: dict[str, Any] | None = None,
    seeds: int = 3,
) -> None:
    """One of the papers' tables, or your own grid: as `threatscope study`."""
    from threatscope.pipeline.studies.results import results_table
    from threatscope.pipeline.studies.study import run_study
    from threatscope.pipeline.studies.tables import choose_table

    with working_copy() as pipeline:
        params = load_params(pipeline.project.params)
        table, model = choose_table(name, model, vary or {}, params.models)
        results = run_study(pipeline.project, params, name, model, table, changes or {}, seeds, pipeline.reproduce)
        headings, rows = results_table(results)
        show_table(f"Study {name}", [dict(zip(headings, row, strict=True)) for row in rows])
