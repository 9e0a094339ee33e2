"""Exports a model as one graph, scored on the validation images of one of the project's datasets."""

from pathlib import Path

from threatscope.api.project import choose_dataset
from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import UsageError
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.packaging.accuracy_check import ScoredVariant
from threatscope.packaging.export import export
from threatscope.pipeline.user_parts import with_network_code
from threatscope.runtime.detector import Detector


def export_model(
    project: ProjectPaths, params: Params, model: str, out: Path, export_format: str, dataset: str | None = None
) -> tuple[ScoredVariant, ScoredVariant]:
    """Write `model` to the folder `out`, and return the scores of the PyTorch reference and of what was written.

    The graph's thresholds are chosen on `dataset`. By default that is the one which has the model's classes.
    """
    bundle = Detector.load(model).bundle
    name = choose_dataset(params, dataset, bundle.manifest.classes)
    split = Dataset.load(project.derived(name, "split"))
    if set(split.info.threats) != set(bundle.operating_points["alarm"].thresholds):
        raise UsageError(f"The threats of {name} are not those of {model}, so thresholds cannot be chosen on it.")
    bundle = with_network_code(bundle, params)
    return export(bundle, export_format, split, Shards(project.derived(name, "original")), out)
