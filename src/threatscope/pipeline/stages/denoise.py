"""The `denoise` stage writes a Wiener-filtered copy of a dataset's pixels."""

from threatscope.config.datasets import Denoise
from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.core.files import write_atomically
from threatscope.datasets.denoise import denoise
from threatscope.datasets.storage import Shards

SETTINGS = (Denoise,)


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Write filtered shards of the dataset `name`, or a placeholder if `wiener` is not set."""
    settings = params.dataset(name).denoise
    folder = project.derived(name, "denoised")
    if settings.wiener is None:
        write_atomically(folder / "off", b"denoise.wiener is not set.\n")
    else:
        denoise(Shards(project.derived(name, "original")), settings.wiener, folder)
