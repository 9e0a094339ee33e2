"""Which outside weights a model started from, and on what terms. Its bundle, tags, card and audit say so."""

from collections.abc import Mapping
from typing import Self

from threatscope.core.settings import Section

PRETRAINED_TAGS = ("pretrained_weights", "pretrained_sha256", "pretrained_licence")  # Of a run and of a version.


class PretrainedSource(Section):
    """A file of weights that was published, or that the user supplied."""

    name: str
    sha256: str  # Of the file, as `sha256sum` prints it.
    licence: str

    @property
    def description(self) -> str:
        """Two sentences of plain text."""
        return f"It builds on the weights {self.name}, SHA-256 {self.sha256}. Their licence is {self.licence}."

    @property
    def tags(self) -> dict[str, str]:
        """The same facts as tags for MLflow."""
        return dict(zip(PRETRAINED_TAGS, (self.name, self.sha256, self.licence), strict=True))

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> Self | None:
        """Return what a version's tags say, or None if they name no such weights."""
        name, sha256, licence = (tags.get(key) for key in PRETRAINED_TAGS)
        return cls(name=name, sha256=sha256, licence=licence) if name and sha256 and licence else None
