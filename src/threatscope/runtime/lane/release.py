"""A champion as a lane knows it: its bundle's hash, the entry that put it into service, and what to beware of."""

from typing import Literal

from threatscope.core.settings import Section

# How a version came into service: by passing the gate, by an override of it, or without ever being judged.
Gate = Literal["passed", "overridden", "ungated"]


class Release(Section):
    """One version of a model, as one entry of its record put it into service. The fields are a stored format."""

    model: str
    version: int
    bundle_sha256: str
    entry_sha256: str  # Of the entry that put it into service. A rollback in the project makes a new one.
    gate: Gate
    synthetic: bool  # The model was trained on generated images.

    @property
    def name(self) -> str:
        """NAME/VERSION, as in the record."""
        return f"{self.model}/{self.version}"

    @property
    def caveats(self) -> list[str]:
        """Sentences on why this release may not deserve trust."""
        sentences = []
        if self.gate == "overridden":
            sentences.append(f"{self.name} did not pass the gate. It was promoted by an override.")
        if self.gate == "ungated":
            sentences.append(f"{self.name} is ungated: an alias alone put it into service.")
        if self.synthetic:
            sentences.append(f"{self.name} was trained on synthetic images. Its figures say nothing about real scans.")
        return sentences
