"""Gathers the files of threatscope-runtime, as `pyproject.toml` selects them.

All go into one private folder, which a `.pth` file adds to the end of `sys.path`. So no module of this distribution
has the same path as one of another, and the full package and whole libraries win wherever they are installed.
"""

import re
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from pathspec import PathSpec

PRIVATE_FOLDER = "threatscope_runtime.files"  # With a dot, so that it cannot be imported as a package.
# Python reads these files in the order of their names. That of an editable full install begins with `_`, and is first.
PATH_FILE = "threatscope_runtime.pth"
SHARED_WITH_FULL_PACKAGE = ("src/threatscope", "constraints.txt", "LICENSE")


class RuntimeFiles(BuildHookInterface):
    """Adds the repository's files to an sdist or a wheel, and the bundled libraries to a wheel."""

    def dependencies(self) -> list[str]:
        """Return the bundled libraries at their pinned versions, to be installed for the build."""
        pins = dict(re.findall(r"^(\S+)==(\S+)", (self._repository / "constraints.txt").read_text(), re.MULTILINE))
        return [f"{name}=={pins[name]}" for name in self.config.get("bundled-libraries", {})]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Tell Hatchling which files to take. `version` is the kind of build, such as `editable`."""
        files = build_data["force_include"]
        if self.target_name == "sdist":
            files |= {str(self._repository / name): name for name in SHARED_WITH_FULL_PACKAGE}
            return
        if version == "editable":
            raise ValueError("threatscope-runtime cannot be editable. To develop, install the full package.")

        source = self._repository / "src"
        own_files = [path.relative_to(source) for path in sorted(source.rglob("*")) if path.is_file()]
        for path in _select(own_files, self.config["own-files"]):
            files[str(source / path)] = f"{PRIVATE_FOLDER}/{path}"
        files[str(Path(self.root, PATH_FILE))] = PATH_FILE
        build_data["extra_metadata"][str(self._repository / "LICENSE")] = "LICENSE"
        for name, patterns in self.config["bundled-libraries"].items():
            _bundle_library(metadata.distribution(name), patterns, build_data)
        # OpenVINO's binaries suit only one Python and one kind of machine.
        build_data["pure_python"] = False
        build_data["tag"] = _wheel_tag(metadata.distribution("openvino"))

    @property
    def _repository(self) -> Path:
        """The folder that holds `src/`: the one above this, or this one in an unpacked sdist."""
        root = Path(self.root)
        return root if (root / "PKG-INFO").exists() else root.parent


def _bundle_library(library: metadata.Distribution, patterns: list[str], build_data: dict[str, Any]) -> None:
    """Add the selected files of an installed library, and its licences in a folder that names its version."""
    paths = [Path(path) for path in library.files or []]
    for path in _select(paths, patterns):
        build_data["force_include"][str(library.locate_file(path))] = f"{PRIVATE_FOLDER}/{path}"
    for path in _select(paths, ["licenses/"]):
        destination = f"bundled/{library.name}-{library.version}/{path.name}"
        build_data["extra_metadata"][str(library.locate_file(path))] = destination


def _select(paths: Iterable[Path], patterns: list[str]) -> Iterator[Path]:
    selection = PathSpec.from_lines("gitignore", [*patterns, "!__pycache__/"])
    return (path for path in paths if selection.match_file(path))


def _wheel_tag(library: metadata.Distribution) -> str:
    return re.findall(r"^Tag: (\S+)", library.read_text("WHEEL") or "", re.MULTILINE)[0]
