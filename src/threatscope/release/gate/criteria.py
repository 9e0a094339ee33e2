"""Reads the criteria for the `gate` command, from a project's params.yaml or from a file of their own."""

from pathlib import Path
from typing import Any

from threatscope.config.evaluation import Evaluate
from threatscope.config.gate import Gate
from threatscope.config.package import Package
from threatscope.config.params import load_params, read_yaml
from threatscope.config.parts import locate_parts
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.core.settings import Section


class Criteria(Section):
    """The sections of a model's settings that a verdict depends on."""

    gate: Gate = Gate()
    package: Package = Package()
    evaluate: Evaluate = Evaluate()


def read_criteria(path: Path, model: str | None) -> tuple[Criteria, list[str]]:
    """Return the criteria in a YAML file, and the context classes of the model's dataset if the file names any.

    `model` says whose criteria apply. It is needed only if the file has several models.
    """
    if not path.is_file():
        raise UsageError(f"{path} does not exist.")
    document = read_yaml(path)
    if not isinstance(document, dict) or "models" not in document:
        if model:
            raise UsageError(f"--model is {model}, but {path} has no `models`. Leave --model out.")
        return _parse_criteria(document, path, str(path)), []

    models = document["models"]
    if not isinstance(models, dict) or not all(isinstance(settings, dict) for settings in models.values()):
        raise ThreatscopeError(f"{path}: `models` should be a map from names to settings.")
    if model is None and len(models) == 1:
        (model,) = models
    if model not in models:
        raise UsageError(f"Say whose criteria in {path} apply, with --model: {format_list(models)}.")
    settings = dict(models[model])
    settings.pop("train", None)
    criteria = _parse_criteria(settings, path, f"{path}, models.{model}")
    if "datasets" not in document:
        return criteria, []
    params = load_params(path)
    return criteria, params.dataset(params.model(str(model)).train.dataset).ingest.context


def _parse_criteria(values: Any, path: Path, source: str) -> Criteria:
    """Check the criteria that came from the file `path`. The user's own metrics are looked for beside that file."""
    criteria = Criteria.parse(values, source)
    locate_parts(criteria, path.parent)
    return criteria
