"""ingest: the raw folder into tables and shards."""

from threatscope.config.datasets import Ingest
from threatscope.data.ingest import ingest
from threatscope.data.summary import in_words
from threatscope.progress import say
from threatscope.project.layout import Project


def run(project: Project, name: str, settings: Ingest) -> None:
    raw = project.raw(name)
    dataset = ingest(raw, settings, project.show(raw), project.derived(name, "original"))
    dataset.save(project.derived(name, "ingest"))
    say(f"{name}: {in_words(dataset)}")
