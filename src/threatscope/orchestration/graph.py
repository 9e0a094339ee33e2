"""Reads DVC's graph of stages for a flow. dvc.yaml is its only description: a stage's `meta` says how to run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from threatscope.config.params import Params, read_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.pipeline.dvc import dvc_target, repository
from threatscope.pipeline.teaching_inputs import sources_in_pipeline


@dataclass(frozen=True)
class Stage:
    """One node of DVC's graph: a stage of a dvc.yaml, or a dataset's .dvc file."""

    address: str  # As `dvc repro` takes it, such as train@gema or data/raw/xray.dvc.
    upstream: list[str]  # The addresses of the stages whose outputs it reads.
    has_command: bool  # False for a .dvc file.
    has_cached_outputs: bool  # Whether it makes anything for DVC's remote.
    pool: str | None  # `meta.pool`: the pool of workers that runs it for a team.
    always: bool  # `meta.always`: it looks at something that DVC cannot see, so every flow runs it.
    publishes: bool  # `meta.publishes`: it writes to MLflow, which must never name data that the remote lacks.


def stages_in_order(project: ProjectPaths, targets: Sequence[str] = ()) -> list[Stage]:
    """Return the targets, by default all of dvc.yaml, and all that they need. Each comes after those that it reads."""
    stages = {}
    with repository(project) as repo:
        graph = _with_source_models(project, repo.index.graph)
        for target in targets or ["dvc.yaml"]:
            for node in repo.stage.collect(dvc_target(project, target), with_deps=True, graph=graph):
                meta = node.meta or {}
                stage = Stage(
                    address=_address(project, node),
                    upstream=sorted(_address(project, earlier) for earlier in graph.successors(node)),
                    has_command=bool(node.cmd),
                    has_cached_outputs=any(out.use_cache for out in node.outs),
                    pool=meta.get("pool"),
                    always=bool(meta.get("always")),
                    publishes=bool(meta.get("publishes")),
                )
                stages[stage.address] = stage
    order = TopologicalSorter({address: stage.upstream for address, stage in stages.items()}).static_order()
    return [stages[address] for address in order]


def _with_source_models(project: ProjectPaths, graph: Any) -> Any:
    """Return the graph with the edges that dvc.yaml lacks: from a training to its teacher's or parent's packaging."""
    params = Params.parse(read_yaml(project.params), project.params.name)
    graph = graph.copy()
    nodes = {_address(project, node): node for node in graph}
    for name, sources in sources_in_pipeline(params).items():
        graph.add_edges_from((nodes[f"train@{name}"], nodes[f"package@{source}"]) for source in sources)
    return graph


def _address(project: ProjectPaths, node: Any) -> str:
    """Return the stage's name from the project's root. DVC's own name for it depends on the current folder."""
    file = project.relative(Path(node.path))
    name = getattr(node, "name", None)
    if not name:
        return file
    return name if file == "dvc.yaml" else f"{file}:{name}"
