"""ingest: the raw folder into tables and shards."""

import logging

from threatscope.config.datasets import Ingest
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.ingestion.ingest import ingest
from threatscope.datasets.summary import describe_dataset

logger = logging.getLogger(__name__)


def run(project: ProjectPaths, name: str, settings: Ingest) -> None:
    raw = project.raw(name)
    dataset = ingest(raw, settings, project.show(raw), project.derived(name, "original"))
    dataset.save(project.derived(name, "ingest"))
    logger.info(f"{name}: {describe_dataset(dataset)}")
