"""The `split` stage assigns images to train, val and test, and records that in the ledger."""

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
    dataset, verdicts = validate_derived(dataset, settings.expectations)
    save_if_valid(name, dataset, verdicts, project.derived(name, "split"), reported=len(source.findings))
    write_ledger(project.ledger(name), ledger)
