"""The `report` stage writes one HTML page about a dataset."""

from threatscope.config.datasets import Denoise
from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.core.files import write_atomically
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.report import dataset_report
from threatscope.datasets.storage import Shards

SETTINGS = (Denoise,)


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Write the HTML report of the dataset `name`."""
    settings = params.dataset(name).denoise
    dataset = Dataset.load(project.derived(name, "split"))
    shards = Shards(project.derived(name, "original"))
    page = dataset_report(name, dataset, lambda image: shards.pixels(image["sha256"]), settings.wiener)
    write_atomically(project.derived(name, "report.html"), page.encode())
