"""balance: as many training images with a threat as without."""

import numpy as np

from threatscope.config.datasets import Balance
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.sampling import balance
from threatscope.datasets.validation.checks import share_with_threats, validate_derived
from threatscope.pipeline.stages.checked import save_if_sound


def run(project: ProjectPaths, name: str, settings: Balance) -> None:
    source, folder = Dataset.load(project.derived(name, "split")), project.derived(name, "balance")
    if not settings.enabled:
        source.save(folder)
        return
    share = share_with_threats(source)
    dataset = balance(source, np.random.default_rng(settings.seed))
    save_if_sound(
        name, *validate_derived(dataset, threat_share=0.5 if 0 < share < 1 else share), folder, len(source.findings)
    )
