"""The `prepare` stage links pretrained weights, and finds mistakes in params.yaml before any work starts.

Its other work, checking the settings and writing the fingerprints, is done by `dispatch` before every stage.
"""

import logging

from threatscope.config.params import ModelSettings, Params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.pipeline.pretrained_links import link_pretrained_weights
from threatscope.pipeline.project.gitignore import ignore_folder
from threatscope.pipeline.teaching_inputs import check_all_inputs, unlabelled_folder, watch_all_inputs
from threatscope.pipeline.upgrade.project_files import needs_upgrade
from threatscope.pipeline.upgrade.settings import implied_settings
from threatscope.pipeline.user_parts import watch_parts
from threatscope.user_code.metrics import load_metric

logger = logging.getLogger(__name__)


def run(project: ProjectPaths, params: Params, _target: str) -> None:
    """Link each model's pretrained weights, teacher and unlabelled images, and check the user's own additions."""
    _check_upgraded(project, params)
    link_pretrained_weights(project, {name: model.train for name, model in params.models.items()})
    check_all_inputs(project, params)
    watch_all_inputs(project, params)
    watch_parts(project, params)  # This finds every wrong path without importing anything.
    for model in params.models.values():
        _load_parts(model)
        if folder := unlabelled_folder(project, model.train):
            ignore_folder(project, folder)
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


def _load_parts(model: ModelSettings) -> None:
    """Import a model's own parts, to see that each is of its kind. Only a network makes us import torch."""
    for metric in model.evaluate.metrics.values():
        load_metric(metric)
    if model.train.augmentation:
        from threatscope.user_code.augmentations import load_augmentation

        load_augmentation(model.train.augmentation)
    if model.train.architecture.code:
        from threatscope.models.build import traits_of
        from threatscope.user_code.loading import explain_errors

        with explain_errors(model.train.architecture.code):
            traits_of(model.train.architecture)
