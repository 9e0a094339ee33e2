"""Which outside weights a model started from, and on what terms. Its bundle, tags, card and audit say so."""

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
