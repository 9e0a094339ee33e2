"""split: train, val and test, remembered in the ledger."""

from threatscope.config.datasets import Split
from threatscope.data.checks import validate_derived
from threatscope.data.dataset import Dataset
from threatscope.data.ledger import read_ledger, write_ledger
from threatscope.data.split import split
from threatscope.project.layout import Project
from threatscope.stages.checked import save_if_sound


def run(project: Project, name: str, settings: Split) -> None:
    source = Dataset.load(project.derived(name, "validate"))
    dataset, ledger = split(source, settings, read_ledger(project.ledger(name)))
    save_if_sound(
        name, *validate_derived(dataset, settings.expectations), project.derived(name, "split"), len(source.findings)
    )
    write_ledger(project.ledger(name), ledger)
