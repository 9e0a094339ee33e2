"""Changes values in params.yaml, and keeps its comments."""

from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from threatscope.config.params import Params, dump_yaml, read_editable_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.core.files import rewrite_text_file
from threatscope.pipeline.dvc import locked_repository


def set_params(project: ProjectPaths, changes: Mapping[str, Any]) -> None:
    """Set each dotted key, such as `models.gema.train.steps`, to its value. Missing sections are made on the way.

    The file is written only if all of it is valid afterwards. Otherwise UsageError says what is wrong.
    """
    with locked_repository(project):
        document = read_editable_yaml(project.params)
        for key, value in changes.items():
            _set_value(document, key, value)
        try:
            content = dump_yaml(document)
            Params.parse(YAML(typ="safe").load(content), "The changed params.yaml")
        except YAMLError as error:
            raise UsageError(f"Nothing was changed, because params.yaml holds only plain values: {error}") from None
        except ThreatscopeError as error:
            raise UsageError(f"{error}\nNothing was changed.") from None
        rewrite_text_file(project.params, content.decode())


def _set_value(document: dict[str, Any], key: str, value: Any) -> None:
    *section_names, name = key.split(".")
    section = document
    for section_name in section_names:
        if section.get(section_name) is None:
            section[section_name] = {}
        if not isinstance(section[section_name], dict):
            raise UsageError(f"{key} cannot be set, because {section_name} is a value and not a section.")
        # YAML's anchors let several entries share one section. Only the entry that the key names may change.
        section[section_name] = _unshared(section[section_name])
        section = section[section_name]
    section[name] = value


def _unshared(section: Any) -> Any:
    """Return a shallow copy of a section, with its comments and without its anchor."""
    copy = section.copy()
    if hasattr(copy, "yaml_set_anchor"):
        copy.yaml_set_anchor(None)
    return copy
