"""Where a project stands: its datasets, its stale stages and its models."""

from dataclasses import dataclass
from typing import Any, Self

from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.core.display import Block, Displayable, Table
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.summary import describe_dataset, summarise
from threatscope.pipeline.dvc import stale_stages
from threatscope.release.audit_log.record import Record
from threatscope.release.audit_log.status import model_status, notices
from threatscope.release.registry.store_identity import forget_other_store


@dataclass(frozen=True, repr=False)
class Status(Displayable):
    """Where a project stands."""

    stale: list[str]  # The stages that `reproduce` would run.
    models: dict[str, dict[str, Any]]  # Each model's `versions`, `challenger` and `champion`, by their numbers.
    notices: list[str]  # What someone should act on.
    _datasets: dict[str, Dataset | None]  # None until a dataset has been split.
    _params: Params

    @classmethod
    def read(cls, paths: ProjectPaths, params: Params) -> Self:
        """Ask the project's files, DVC and the tracking store."""
        folders = {name: paths.derived(name, "split") for name in params.datasets}
        datasets = {name: Dataset.load(folder) if folder.is_dir() else None for name, folder in folders.items()}
        records = [Record(paths, params.tracking, name) for name in params.models]
        models = {record.name: model_status(record) for record in records}
        if records and records[0].versions.has_store:
            # The `register` stage is stale if the store was replaced, which only the open store can tell.
            store = records[0].versions.store
            with store.translate_errors():
                forget_other_store(paths, store.uri, store.identity())
        all_notices = [notice for record in records for notice in notices(record)]
        return cls(stale_stages(paths), models, all_notices, datasets, params)

    def as_json(self) -> dict[str, Any]:
        datasets = {name: summarise(dataset) if dataset else None for name, dataset in self._datasets.items()}
        return {"datasets": datasets, "stale": self.stale, "models": self.models}

    def blocks(self) -> list[Block]:
        datasets = [
            [name, describe_dataset(data) if data else "not split yet"] for name, data in self._datasets.items()
        ]
        models = [
            [name, self._params.models[name].train.dataset, len(row["versions"]), row["challenger"], row["champion"]]
            for name, row in self.models.items()
        ]
        stale = f"Stale: {', '.join(self.stale)}. Run `dvc repro`." if self.stale else "All stages are up to date."
        return [
            Table(["Dataset", "Contents"], datasets),
            "",
            Table(["Model", "Dataset", "Versions", "Challenger", "Champion"], models),
            "",
            stale,
            *self.notices,
        ]
