"""The `prepare` stage links pretrained weights, and finds mistakes in params.yaml before any work starts.

Its other work, checking the settings and writing the fingerprints, is done by `dispatch` before every stage.
"""

import logging

from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.pipeline.pretrained_links import link_pretrained_weights
from threatscope.pipeline.upgrade.project_files import needs_upgrade
from threatscope.pipeline.upgrade.settings import implied_settings

logger = logging.getLogger(__name__)


def run(project: ProjectPaths, params: Params, _target: str) -> None:
    """Link each model's pretrained weights, and check the user's own expectations of the data."""
    _check_upgraded(project, params)
    link_pretrained_weights(project, {name: model.train for name, model in params.models.items()})
    for dataset in params.datasets.values():
        for expectation in dataset.validation.expectations + dataset.split.expectations:
            # Imported only for a project that has expectations, because their library takes seconds to load.
            from threatscope.datasets.validation.expectations import check_expectation

            check_expectation(expectation)


def _check_upgraded(project: ProjectPaths, params: Params) -> None:
    """Warn of a project that an earlier version made. Refuse it if one of its models would become another network."""
    if not needs_upgrade(project):
        return
    advice = "An earlier version made this project. Run `threatscope upgrade`."
    if settings := implied_settings(params):
        raise ThreatscopeError(f"{advice} It sets {format_list(settings)}, which keeps the networks as they were.")
    logger.warning(advice)
