"""A study, with its runs side by side on the GPU pool."""

from typing import Any

from threatscope.flows import run_study, show_table, working_copy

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
    with working_copy() as pipeline:
        rows = run_study(pipeline, name, model=model, vary=vary, changes=changes, seeds=seeds)
        show_table(f"Study {name}", rows)
