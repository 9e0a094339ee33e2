"""The result of adding a delivery of images to a project."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from threatscope.config.params import Params
from threatscope.config.training import Kind
from threatscope.core.display import Block, Displayable
from threatscope.datasets.ingestion.model_labels import is_from_model
from threatscope.datasets.kinds import KIND_NAMES
from threatscope.pipeline.project.adding import Added


@dataclass(frozen=True, repr=False)
class Delivery(Displayable):
    """What `Project.add` took in."""

    dataset: str
    images: int  # It is 0 if the dataset had these very files already.
    labels: str | None  # The `labels` option, if it was given.
    format: str | None = None
    new_classes: list[str] = field(default_factory=list)
    context: list[str] = field(default_factory=list)
    group: str | None = None
    unlabelled_images: int = 0
    images_from_a_model: int = 0  # Those that a model chose or labelled.
    errors: list[str] = field(default_factory=list)  # Faults in the labels, which will stop the `validate` stage.
    retuned_models: list[str] = field(default_factory=list)  # Those that changed from the sample's recipe to `tuned`.
    has_model: bool = True  # Whether any model trains on the dataset.
    models: list[str] = field(default_factory=list)  # All that train on the dataset.
    # The rest is told only of a dataset's first delivery, and only with `best_start`.
    kind: Kind | None = None
    best_model: str | None = None  # The model that has the best start for that kind of image.
    best_model_is_new: bool = False  # Whether `add` wrote its entry.
    download: str | None = None  # The pretrained weights that its training will download.

    @classmethod
    def from_added(cls, dataset: str, added: Added, labels: str | None, params: Params) -> Self:
        """Summarise what the pipeline's `add` returned."""
        models = [name for name, model in params.models.items() if model.train.dataset == dataset]
        if added.reading is None:
            return cls(dataset, 0, labels, has_model=bool(models), models=models)
        best = added.best_model
        entries = added.reading.entries
        return cls(
            dataset,
            len(entries),
            labels,
            format=added.reading.formats[0],
            new_classes=added.new_classes,
            context=added.settings.context,
            group=added.settings.group,
            unlabelled_images=sum(not entry.labelled for entry in entries.values()),
            images_from_a_model=sum(labels == "model" or is_from_model(*image) for image in entries.items()),
            errors=[str(finding) for finding in added.reading.findings if finding.severity == "error"],
            retuned_models=added.retuned,
            has_model=bool(models),
            models=models,
            kind=best.kind if best else None,
            best_model=best.name if best else None,
            best_model_is_new=bool(best and best.is_new),
            download=best.download if best else None,
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def blocks(self) -> list[Block]:
        if not self.images:
            advice = "To change how they are read, edit params.yaml."
            if self.labels:
                advice = f"Their labels are marked `{self.labels}`."
            return [f"{self.dataset} has these very files already. {advice}"]

        lines: list[Block] = [f"Added {self.images:,} images to {self.dataset}, read as {self.format}."]
        if self.new_classes:
            lines.append(f"New classes: {', '.join(self.new_classes)}.")
        if self.group:
            lines.append(f"The images of one {self.group} stay in one split.")
        lines.append(f"Context classes, which raise no alarm: {', '.join(self.context) or 'none'}.")
        if self.unlabelled_images:
            lines.append(f"{self.unlabelled_images:,} have no labels, and will be set aside.")
        if self.images_from_a_model:
            lines.append(
                f"A model chose or labelled {self.images_from_a_model:,}, "
                "so by default they are used for training only."
            )
        if self.errors:
            lines.append(
                f"The labels have {len(self.errors):,} errors, which will stop `validate`. The first: {self.errors[0]}"
            )
        return lines + self._lines_about_models()

    def _lines_about_models(self) -> list[Block]:
        lines: list[Block] = []
        if self.retuned_models:
            lines.append(
                f"{', '.join(self.retuned_models)}: the recipe is now `tuned`. "
                "Set train.minutes in params.yaml for a time budget."
            )
        if self.kind:
            start = f"the best start that we know for {KIND_NAMES[self.kind]}"
            if self.best_model_is_new:
                lines.append(f"{self.best_model}: a new model in params.yaml, with {start}.")
            else:
                lines.append(f"{self.best_model} has {start}.")
        if self.download:
            lines.append(f"Its first training will download the pretrained weights {self.download}.")
        if not self.has_model:
            lines.append(
                f"No model trains on it yet. In params.yaml, set a model's train.dataset to {self.dataset}, "
                "or copy an entry."
            )
        return lines
