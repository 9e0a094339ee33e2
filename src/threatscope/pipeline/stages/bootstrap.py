"""bootstrap: BWFER's α-R resampling of the training split."""

import numpy as np

from threatscope.config.datasets import Bootstrap
from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.sampling import bootstrap
from threatscope.datasets.validation.checks import share_with_threats, validate_derived
from threatscope.pipeline.stages.saving import save_if_valid

SETTINGS = (Bootstrap,)


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Save the dataset `name` with a resampled training split, or unchanged if `alpha` is not set."""
    settings = params.dataset(name).bootstrap
    source, folder = Dataset.load(project.derived(name, "balance")), project.derived(name, "bootstrap")
    if settings.alpha is None:
        source.save(folder)
        return
    dataset = bootstrap(source, settings.alpha, np.random.default_rng(settings.seed))
    save_if_valid(
        name, *validate_derived(dataset, threat_share=share_with_threats(source)), folder, len(source.findings)
    )
