"""The `balance` stage samples as many training images with a threat as without."""

import numpy as np

from threatscope.config.datasets import Balance
from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.sampling import balance
from threatscope.datasets.validation.checks import share_with_threats, validate_derived
from threatscope.pipeline.stages.saving import save_if_valid

SETTINGS = (Balance,)


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Save the dataset `name` with a balanced training split, or unchanged if balancing is off."""
    settings = params.dataset(name).balance
    source = Dataset.load(project.derived(name, "split"))
    folder = project.derived(name, "balance")
    if not settings.enabled:
        source.save(folder)
        return
    source_share = share_with_threats(source)
    expected_share = 0.5 if 0 < source_share < 1 else source_share  # Images of one kind alone cannot be balanced.
    balanced = balance(source, np.random.default_rng(settings.seed))
    dataset, verdicts = validate_derived(balanced, threat_share=expected_share)
    save_if_valid(name, dataset, verdicts, folder, reported=len(source.findings))
