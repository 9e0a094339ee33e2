"""The result of shipping a champion to a lane."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from threatscope.core.display import Block, Displayable
from threatscope.runtime.lane.release import Release


@dataclass(frozen=True, repr=False)
class Shipment(Displayable):
    """A file with a model's champion and its record, for `threatscope lane install`."""

    file: Path
    sha256: str  # Of the file, as `sha256sum` prints it.
    _release: Release
    _backend: str

    @property
    def model(self) -> str:
        """The model's name."""
        return self._release.model

    @property
    def version(self) -> int:
        """The champion's number."""
        return self._release.version

    @property
    def bundle_sha256(self) -> str:
        """The hash of the champion's bundle."""
        return self._release.bundle_sha256

    @property
    def notices(self) -> list[str]:
        """Sentences on what someone should know before the file goes to a lane."""
        sentences = self._release.caveats
        if self._backend == "torch":
            sentences.append(
                f"{self._release.name} runs in PyTorch, so its lane needs the full install. For the small one, "
                "set package.runtime to openvino, and promote the new version."
            )
        return sentences

    def as_json(self) -> dict[str, Any]:
        return {"file": str(self.file), "sha256": self.sha256, **self._release.model_dump(), "notices": self.notices}

    def blocks(self) -> list[Block]:
        command = shlex.join(["threatscope", "lane", "install", self.file.name, "DIR", "--sha256", self.sha256])
        return [
            f"Wrote {self._release.name} to {self.file}.",
            f"Bundle: {self.bundle_sha256}",
            f"SHA-256 of the file: {self.sha256}",
            *self.notices,
            "Send that SHA-256 by another way than the file. At the lane, run:",
            f"  {command}",
        ]
