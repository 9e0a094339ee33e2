"""report: one page on a dataset."""

from threatscope.config.datasets import Denoise
from threatscope.data.dataset import Dataset
from threatscope.data.dataset_report import dataset_report
from threatscope.data.shards import Shards
from threatscope.files import write_whole
from threatscope.project.layout import Project


def run(project: Project, name: str, settings: Denoise) -> None:
    dataset, shards = Dataset.load(project.derived(name, "split")), Shards(project.derived(name, "original"))
    page = dataset_report(name, dataset, lambda image: shards.pixels(image["sha256"]), settings.wiener)
    write_whole(project.derived(name, "report.html"), page.encode())
