"""Gives a dataset's first real data a model with the best start, in params.yaml, and keeps the user's comments."""

import re
import textwrap
from collections.abc import Collection
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from threatscope.config.params import Params, dump_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.config.training import Kind, Train
from threatscope.datasets.kinds import KIND_NAMES
from threatscope.pipeline.project.best_start import best_train_settings, free_name, is_same_start, new_entry

_PLACEHOLDER = "the-new-entry-goes-here"
_ENTRY_INDENT = "  "  # As `dump_yaml` writes the keys of `models`.
_LINE_BETWEEN_ENTRIES = re.compile(r"\s*| {0,2}#.*\s*")  # A blank line, or a comment that is about what follows.


class BestModel(NamedTuple):
    """The model that has the best start for a dataset."""

    name: str
    kind: Kind
    is_new: bool
    download: str | None  # The pretrained weights that its training will download.


def with_best_start(
    project: ProjectPaths, document: Any, dataset: str, kind: Kind, retuned: Collection[str]
) -> tuple[bytes, BestModel]:
    """Return the text of the editable params.yaml `document`, in which a model of `dataset` has the best start.

    `kind` is what the images look like, and a model's `train.kind` overrules it. Of the entries that exist, only the
    `retuned` ones may change, which have just left the sample's recipe.
    """
    values = YAML(typ="safe").load(dump_yaml(document))
    params = Params.parse(values, "params.yaml, with this data added")
    models = {name: model.train for name, model in params.models.items() if model.train.dataset == dataset}
    kind = next((train.kind for train in models.values() if train.kind), kind)
    settings = best_train_settings(params, dataset, kind)
    best = Train.parse(settings, "The best start")

    for name, train in models.items():
        if is_same_start(train, best):
            if name in retuned:
                section = document["models"][name]["train"]
                section.update({key: value for key, value in settings.items() if section.get(key) is None})
            return dump_yaml(document), BestModel(name, kind, is_new=False, download=_download_of(train))

    neighbour = next(iter(models), None)
    model = BestModel(free_name(project, params, dataset), kind, is_new=True, download=_download_of(best))
    entry = new_entry(settings, values["models"].get(neighbour))
    text = _comment_for(model, neighbour) + dump_yaml({model.name: entry}).decode()
    return _insert_entry(document, model.name, text, after=neighbour), model


def _download_of(train: Train) -> str | None:
    return (train.weights or train.backbone) if train.published_weights else None


def _comment_for(model: BestModel, neighbour: str | None) -> str:
    lines = [f"The best start that threatscope knows for {KIND_NAMES[model.kind]}. If you delete it, it stays deleted."]
    if neighbour:
        lines.append(f"Its budgets and its gate were copied from {neighbour}.")
    if model.download:
        lines.append(f"Its first training downloads the pretrained weights {model.download}.")
    return "".join(f"# {line}\n" for line in lines)


def _insert_entry(document: Any, name: str, text: str, after: str | None) -> bytes:
    """Return the document's text with an entry's `text` behind the model `after`, or behind all models.

    ruamel.yaml ties a comment to the value above it. An entry that it inserted would come between the next entry and
    that one's comment, so it only marks the place.
    """
    models = document["models"]
    document.fa.set_block_style()
    models.fa.set_block_style()
    models.insert(list(models).index(after) + 1 if after else len(models), name, _PLACEHOLDER)
    lines = dump_yaml(document).decode().splitlines(keepends=True)
    place = next(number for number, line in enumerate(lines) if _PLACEHOLDER in line)
    del lines[place]
    while _LINE_BETWEEN_ENTRIES.fullmatch(lines[place - 1]):
        place -= 1
    lines.insert(place, "\n" + textwrap.indent(text, _ENTRY_INDENT))
    return "".join(lines).encode()
