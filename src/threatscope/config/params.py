"""`params.yaml` as a whole."""

import io
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from threatscope.config.datasets import DatasetSettings
from threatscope.config.evaluation import Evaluate
from threatscope.config.gate import Gate
from threatscope.config.package import Package
from threatscope.config.tracking import Tracking
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.core.settings import Name, Section


class ModelSettings(Section):
    """Every section must be present, if only as `{}`: DVC watches each by name."""

    train: Train
    package: Package
    evaluate: Evaluate
    gate: Gate


class Params(Section):
    datasets: dict[Name, DatasetSettings]
    models: dict[Name, ModelSettings]
    tracking: Tracking

    @model_validator(mode="after")
    def _models_have_their_data(self) -> Self:
        for name, model in self.models.items():
            train, key = model.train, f"models.{name}"
            if (dataset := self.datasets.get(train.dataset)) is None:
                raise ValueError(
                    f"{key}.train.dataset is {train.dataset!r}, but the datasets are {format_list(self.datasets)}."
                )
            if train.pixels == "denoised" and not dataset.denoise.wiener:
                raise ValueError(
                    f"{key}.train.pixels is denoised, but datasets.{train.dataset}.denoise.wiener is not set. "
                    "Set it, or train on the original pixels."
                )
            threats = [name for name in dataset.ingest.classes or [] if name not in dataset.ingest.context]
            for named in [*model.package.alarm.pfa_by_class, *model.package.review.pfa_by_class]:
                if threats and named not in threats:
                    raise ValueError(f"{key}.package names {named!r}, but the threats are {format_list(threats)}.")
        return self

    def dataset(self, name: str) -> DatasetSettings:
        if name not in self.datasets:
            raise UsageError(f"params.yaml has no dataset {name!r}. It has {format_list(self.datasets)}.")
        return self.datasets[name]

    def model(self, name: str) -> ModelSettings:
        if name not in self.models:
            raise UsageError(f"params.yaml has no model {name!r}. It has {format_list(self.models)}.")
        return self.models[name]


def read_yaml(path: Path) -> Any:
    """Read as DVC does, as YAML 1.2 in UTF-8, so that both see the same values."""
    try:
        return YAML(typ="safe").load(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ThreatscopeError(f"{path} is not UTF-8, which DVC needs. Save it again as UTF-8.") from None
    except YAMLError as error:
        raise ThreatscopeError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_editable_yaml(path: Path) -> Any:
    """The settings with their comments, for `dump_yaml`."""
    return YAML().load(path.read_text(encoding="utf-8-sig"))


def dump_yaml(document: Any, list_indent: tuple[int, int] = (2, 0)) -> bytes:
    yaml, text = YAML(), io.BytesIO()
    yaml.width = 200
    yaml.indent(sequence=list_indent[0], offset=list_indent[1])  # The columns of a list's items, and of its dashes.
    yaml.representer.add_representer(type(None), lambda out, _: out.represent_scalar("tag:yaml.org,2002:null", "null"))
    yaml.dump(document, text)
    return text.getvalue()


def keep_only_models(document: Any, models: Collection[str]) -> None:
    """Take out the other models, and the datasets that none of these trains on."""
    datasets = {document["models"][name]["train"]["dataset"] for name in models}
    for section, kept in (("models", models), ("datasets", datasets)):
        for other in [name for name in document[section] if name not in kept]:
            del document[section][other]


def load_params(path: Path) -> Params:
    return Params.parse(read_yaml(path), path.name)
