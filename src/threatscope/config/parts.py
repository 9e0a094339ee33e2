"""How params.yaml names a user's own part: a network, an augmentation or a metric. Nothing here imports one."""

import re
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pydantic import BaseModel, JsonValue, PrivateAttr, field_validator, model_validator

from threatscope.core.errors import ThreatscopeError
from threatscope.core.settings import Section

LAYOUT_SUFFIXES = (".yaml", ".yml")
_NAME = r"[^\W\d]\w*"
_IMPORT_PATH = re.compile(rf"{_NAME}(\.{_NAME})*[:.]{_NAME}")


class Part(Section):
    """An import path with its arguments, or the path of an Ultralytics model YAML. A bare text is the path alone.

    A part can be loaded only after `locate` has given it a folder, which no stored file can do. So the part that a
    bundle's manifest names is never imported.
    """

    path: str
    arguments: dict[str, JsonValue] = {}

    _folder: Path | None = PrivateAttr(None)
    _key: str = PrivateAttr("")

    @model_validator(mode="before")
    @classmethod
    def _text_is_the_path(cls, setting: Any) -> Any:
        return {"path": setting} if isinstance(setting, str) else setting

    @field_validator("path")
    @classmethod
    def _check_form(cls, path: str) -> str:
        if path.endswith(LAYOUT_SUFFIXES):
            if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
                raise ValueError(f"{path} must lie in the project, and be named from its folder: nets/mine.yaml.")
        elif not _IMPORT_PATH.fullmatch(path) or path.endswith(".py") or ".py:" in path:
            raise ValueError(f"{path!r} is no import path. For TinyNet in parts/tiny.py, write parts.tiny:TinyNet.")
        return path

    @property
    def is_layout(self) -> bool:
        """Whether the path is that of a model YAML, and not an import path."""
        return self.path.endswith(LAYOUT_SUFFIXES)

    @property
    def module_and_name(self) -> tuple[str, str]:
        """The module's dotted name, and the name of the object in it."""
        module, _, name = self.path.replace(":", ".").rpartition(".")
        return module, name

    @property
    def is_located(self) -> bool:
        """Whether the part comes from the user's own settings, and so may be loaded."""
        return self._folder is not None

    @property
    def folder(self) -> Path:
        """The folder in which the part's files are looked for. Raises an error if the part has not been located."""
        if self._folder is None:
            raise ThreatscopeError(f"{self.path} is not named by params.yaml, so it is not loaded.")
        return self._folder

    def locate(self, folder: Path, key: str) -> Self:
        """Allow the part to be loaded from `folder`, and return it. `key` is what errors call its setting."""
        self._folder = folder.absolute()
        self._key = key
        return self

    def error(self, problem: str, file: Path | None = None, line: int | None = None) -> ThreatscopeError:
        """Return an error that names the part's setting, and the file and the line if they are known."""
        place = ""
        if file:
            shown = file.relative_to(self.folder) if file.is_relative_to(self.folder) else file
            place = f"{shown}, line {line}: " if line else f"{shown}: "
        message = f"{self._key} is {self.path}. {place}{problem}"
        return ThreatscopeError(message)


def looks_like_part(text: str) -> bool:
    """Tell whether a value of `train.network` is a path. No built-in network's name has a dot, a colon or a slash."""
    return any(character in text for character in ".:/")


def parts_in(settings: Any, key: str = "") -> dict[str, Part]:
    """Return the parts anywhere in a group of settings, by their dotted keys. `key` is that of the group itself."""
    if isinstance(settings, Part):
        return {key: settings}
    parts: dict[str, Part] = {}
    if isinstance(settings, BaseModel | dict):
        for name, value in dict(settings).items():
            parts |= parts_in(value, f"{key}.{name}" if key else str(name))
    return parts


def locate_parts(settings: Any, folder: Path, key: str = "") -> None:
    """Allow all parts in the user's own settings to be loaded from `folder`. `key` is that of the settings."""
    for part_key, part in parts_in(settings, key).items():
        if not part.is_located:
            part.locate(folder, part_key)
