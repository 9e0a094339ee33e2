"""denoise: the pixels, Wiener-filtered."""

from threatscope.config.datasets import Denoise
from threatscope.data.denoise import denoise
from threatscope.data.shards import Shards
from threatscope.files import write_whole
from threatscope.project.layout import Project


def run(project: Project, name: str, settings: Denoise) -> None:
    folder = project.derived(name, "denoised")
    if settings.wiener is None:
        write_whole(folder / "off", b"denoise.wiener is not set.\n")
    else:
        denoise(Shards(project.derived(name, "original")), settings.wiener, folder)
