"""The `ingest` stage reads a raw folder into tables of labels and shards of pixels."""

import logging

from threatscope.config.datasets import Ingest
from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.ingestion.ingest import ingest
from threatscope.datasets.summary import describe_dataset

logger = logging.getLogger(__name__)

SETTINGS = (Ingest,)


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Read the raw folder of the dataset `name`, and write its tables and its shards of pixels."""
    settings = params.dataset(name).ingest
    raw = project.raw(name)
    dataset = ingest(raw, settings, project.relative(raw), project.derived(name, "original"))
    dataset.save(project.derived(name, "ingest"))
    logger.info(f"{name}: {describe_dataset(dataset)}")
