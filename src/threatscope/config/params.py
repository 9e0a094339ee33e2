"""Reads, checks and writes `params.yaml`, which holds all of a project's settings."""

import io
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import RoundTripRepresenter, SafeRepresenter

from threatscope.config.datasets import DatasetSettings
from threatscope.config.evaluation import Evaluate
from threatscope.config.gate import Gate
from threatscope.config.package import Package
from threatscope.config.parts import locate_parts
from threatscope.config.tracking import Tracking
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.core.settings import Name, Section


class ModelSettings(Section):
    """One entry of `models`. Every section must be present, if only as `{}`, because DVC watches each by name."""

    train: Train
    package: Package
    evaluate: Evaluate
    gate: Gate

    @model_validator(mode="after")
    def _check_user_parts(self) -> Self:
        if self.train.architecture.code and self.package.runtime in ("torch", "cuda"):
            raise ValueError(
                f"package.runtime is {self.package.runtime}, which would run the code of {self.train.network_name} "
                "wherever the model is served. Your own network is served from its graph: use auto, int8 or openvino."
            )
        if unknown := [name for name in self.gate.floors.metrics if name not in self.evaluate.metrics]:
            raise ValueError(
                f"gate.floors.metrics has {format_list(unknown)}, "
                f"but evaluate.metrics has {format_list(self.evaluate.metrics)}. Correct the name, or add the metric."
            )
        return self


class Params(Section):
    """The whole of params.yaml."""

    datasets: dict[Name, DatasetSettings]
    models: dict[Name, ModelSettings]
    tracking: Tracking

    @model_validator(mode="after")
    def _check_models_against_datasets(self) -> Self:
        for name, model in self.models.items():
            if model.train.dataset not in self.datasets:
                raise ValueError(
                    f"models.{name}.train.dataset is {model.train.dataset!r}, "
                    f"but the datasets are {format_list(self.datasets)}."
                )
            _check_model_against_dataset(f"models.{name}", model, self.datasets[model.train.dataset])
        return self

    def dataset(self, name: str) -> DatasetSettings:
        """Return a dataset's settings. For an unknown name, the error lists the known ones."""
        if name not in self.datasets:
            raise UsageError(f"params.yaml has no dataset {name!r}. It has {format_list(self.datasets)}.")
        return self.datasets[name]

    def model(self, name: str) -> ModelSettings:
        """Return a model's settings. For an unknown name, the error lists the known ones."""
        if name not in self.models:
            raise UsageError(f"params.yaml has no model {name!r}. It has {format_list(self.models)}.")
        return self.models[name]


def _check_model_against_dataset(key: str, model: ModelSettings, dataset: DatasetSettings) -> None:
    if model.train.pixels == "denoised" and not dataset.denoise.wiener:
        raise ValueError(
            f"{key}.train.pixels is denoised, but datasets.{model.train.dataset}.denoise.wiener is not set. "
            "Set it, or train on the original pixels."
        )
    threats = [name for name in dataset.ingest.classes or [] if name not in dataset.ingest.context]
    for class_name in [*model.package.alarm.pfa_by_class, *model.package.review.pfa_by_class]:
        if threats and class_name not in threats:
            raise ValueError(f"{key}.package names {class_name!r}, but the threats are {format_list(threats)}.")


def read_yaml(path: Path) -> Any:
    """Return a file's values. The file is read as DVC reads it, as YAML 1.2 in UTF-8, so both see the same values."""
    try:
        return YAML(typ="safe").load(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ThreatscopeError(f"{path} is not UTF-8, which DVC needs. Save it again as UTF-8.") from None
    except YAMLError as error:
        raise ThreatscopeError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_editable_yaml(path: Path) -> Any:
    """Return a YAML file's content with its comments and layout, to be changed and given to `dump_yaml`."""
    return YAML().load(path.read_text(encoding="utf-8-sig"))


class _ExplicitNulls(RoundTripRepresenter):
    """Writes None as `null` instead of leaving the value blank.

    ruamel.yaml keeps representers by class, so changing its own class would change the files that DVC writes too.
    """

    yaml_representers = RoundTripRepresenter.yaml_representers | {type(None): SafeRepresenter.represent_none}


def dump_yaml(document: Any, list_indent: tuple[int, int] = (2, 0)) -> bytes:
    """Return the text of a document from `read_editable_yaml`, in UTF-8.

    `list_indent` holds the columns of a list's items and of its dashes.
    """
    yaml = YAML()
    yaml.Representer = _ExplicitNulls
    yaml.width = 200
    yaml.indent(sequence=list_indent[0], offset=list_indent[1])
    text = io.BytesIO()
    yaml.dump(document, text)
    return text.getvalue()


def keep_only_models(document: Any, models: Collection[str]) -> None:
    """Delete all other models from an editable params.yaml, and the datasets that none of `models` trains on."""
    datasets = {document["models"][name]["train"]["dataset"] for name in models}
    for name in set(document["models"]) - set(models):
        del document["models"][name]
    for name in set(document["datasets"]) - datasets:
        del document["datasets"][name]


def load_params(path: Path) -> Params:
    """Read and check params.yaml. The error names every bad key. The user's own parts are not imported."""
    params = Params.parse(read_yaml(path), path.name)
    locate_parts(params, path.parent)
    return params
