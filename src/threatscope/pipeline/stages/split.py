"""split: train, val and test, remembered in the ledger."""

from threatscope.config.datasets import Split
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.splitting.ledger import read_ledger, write_ledger
from threatscope.datasets.splitting.split import split
from threatscope.datasets.validation.checks import validate_derived
from threatscope.pipeline.stages.checked import save_if_sound


def run(project: ProjectPaths, name: str, settings: Split) -> None:
    source = Dataset.load(project.derived(name, "validate"))
    dataset, ledger = split(source, settings, read_ledger(project.ledger(name)))
    save_if_sound(
        name, *validate_derived(dataset, settings.expectations), project.derived(name, "split"), len(source.findings)
    )
    write_ledger(project.ledger(name), ledger)
