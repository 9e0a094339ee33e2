"""Tells the files of Python and of installed distributions, which count by their versions, from all other code."""

import sysconfig
from functools import cache
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

import orjson

INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_OUR_PACKAGE = Path(__file__).resolve().parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def is_installed(file: Path, project_folder: Path) -> bool:
    """Tell whether a file or folder belongs to Python, to threatscope or to an installed distribution."""
    if INSTALL_FOLDERS.intersection(file.parts):
        return True
    file = file.resolve()
    if file.is_relative_to(_STANDARD_LIBRARY) or file.is_relative_to(_OUR_PACKAGE):
        return True
    # An editable distribution around the project vouches for nothing, because all of the user's files lie in it.
    folders = [folder for folder in _editable_folders() if not project_folder.resolve().is_relative_to(folder)]
    return any(file.is_relative_to(folder) for folder in folders)


def is_standard_library(filename: str) -> bool:
    """Tell whether a code object's file name is one of Python's own, which may be frozen into the interpreter."""
    file = Path(filename)
    is_in_its_folder = file.resolve().is_relative_to(_STANDARD_LIBRARY) and not INSTALL_FOLDERS.intersection(file.parts)
    return is_in_its_folder or filename.startswith("<frozen ")


@cache
def _editable_folders() -> list[Path]:
    """Return the source folder of each distribution that is installed as editable."""
    folders = []
    for distribution in metadata.distributions():
        origin = orjson.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            folders.append(Path(unquote(urlparse(origin["url"]).path)).resolve())
    return folders
