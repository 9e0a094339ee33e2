"""The `bootstrap` stage resamples the training split by BWFER's α-R method."""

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
    source = Dataset.load(project.derived(name, "balance"))
    folder = project.derived(name, "bootstrap")
    if settings.alpha is None:
        source.save(folder)
        return
    resampled = bootstrap(source, settings.alpha, np.random.default_rng(settings.seed))
    dataset, verdicts = validate_derived(resampled, threat_share=share_with_threats(source))
    save_if_valid(name, dataset, verdicts, folder, reported=len(source.findings))
