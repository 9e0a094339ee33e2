"""Writes a dataset's entry into params.yaml, and keeps the user's comments."""

from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from threatscope.config.datasets import Ingest
from threatscope.config.params import Params, dump_yaml, read_editable_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.config.training import Kind
from threatscope.pipeline.project.model_entry import BestModel, with_best_start

_OTHER_SECTIONS = ("validate", "split", "balance", "bootstrap", "denoise")
_SAMPLE_BUDGET = ("epochs", "lr", "image_size")  # Settings that only suit the sample.


class EditedParams(NamedTuple):
    """The new content of params.yaml, the models that it moves from the sample's recipe to `tuned`, and the best."""

    content: bytes
    retuned: list[str]
    best_model: BestModel | None


def params_with_dataset(
    project: ProjectPaths, name: str, ingest: Ingest, replaces_sample: bool, kind: Kind | None = None
) -> EditedParams:
    """Return params.yaml with `ingest` as the settings of the dataset `name`. The result is checked, not written.

    With a `kind`, the dataset also gets a model with the best start for that kind of image, unless it has one.
    """
    document = read_editable_yaml(project.params)
    empty_entry = CommentedMap(ingest=CommentedMap(), **{key: {} for key in _OTHER_SECTIONS})
    entry = document["datasets"].setdefault(name, empty_entry)
    section = entry["ingest"]
    section.fa.set_block_style()
    # A key that is not needed is reset and not removed, because its comments would go with it.
    defaults = {key: Ingest.model_fields[key].default for key in section}
    for key, value in (defaults | ingest.model_dump(exclude_defaults=True)).items():
        section[key] = _on_one_line(value)

    retuned = []
    if replaces_sample:
        entry.pop("terms", None)
        retuned = _leave_quick_recipe(document["models"], name)
    if kind:
        content, best_model = with_best_start(project, document, name, kind, retuned)
    else:
        content, best_model = dump_yaml(document), None
    Params.parse(YAML(typ="safe").load(content), "params.yaml, with this data added")
    return EditedParams(content, retuned, best_model)


def _leave_quick_recipe(models: dict[str, Any], dataset: str) -> list[str]:
    """Give the `tuned` recipe to the dataset's models that have the sample's recipe, and return their names."""
    retuned = []
    for name, settings in models.items():
        train = settings["train"]
        if train["dataset"] == dataset and train.get("recipe") == "quick":
            train["recipe"] = "tuned"
            train.update({key: None for key in _SAMPLE_BUDGET if key in train})
            retuned.append(name)
    return retuned


def _on_one_line(value: Any) -> Any:
    if not isinstance(value, list | dict):
        return value
    node = CommentedSeq(value) if isinstance(value, list) else CommentedMap(value)
    node.fa.set_flow_style()
    return node
