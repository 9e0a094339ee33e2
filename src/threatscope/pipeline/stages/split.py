"""split: train, val and test, remembered in the ledger."""

from threatscope.config.datasets import Split
from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.splitting.ledger import read_ledger, write_ledger
from threatscope.datasets.splitting.split import split
from threatscope.datasets.validation.checks import validate_derived
from threatscope.pipeline.stages.saving import save_if_valid

SETTINGS = (Split,)


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Split the dataset `name`, and extend its ledger. An image that the ledger knows keeps its split."""
    settings = params.dataset(name).split
    source = Dataset.load(project.derived(name, "validate"))
    dataset, ledger = split(source, settings, read_ledger(project.ledger(name)))
    save_if_valid(
        name, *validate_derived(dataset, settings.expectations), project.derived(name, "split"), len(source.findings)
    )
    write_ledger(project.ledger(name), ledger)
