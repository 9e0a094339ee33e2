"""The `prepare` stage links pretrained weights, and finds mistakes in params.yaml before any work starts.

Its other work, checking the settings and writing the fingerprints, is done by `dispatch` before every stage.
"""

from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.pipeline.pretrained_links import link_pretrained_weights


def run(project: ProjectPaths, params: Params, _target: str) -> None:
    """Link each model's pretrained weights, and check the user's own expectations of the data."""
    link_pretrained_weights(project, {name: model.train for name, model in params.models.items()})
    for dataset in params.datasets.values():
        for expectation in dataset.validation.expectations + dataset.split.expectations:
            # Imported only for a project that has expectations, because their library takes seconds to load.
            from threatscope.datasets.validation.expectations import check_expectation

            check_expectation(expectation)
