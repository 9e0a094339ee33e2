"""The result of adding a delivery of images to a project."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from threatscope.api.display import Block, Displayable
from threatscope.config.params import Params
from threatscope.datasets.ingestion.model_labels import is_from_model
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

    @classmethod
    def from_added(cls, dataset: str, added: Added, labels: str | None, params: Params) -> Self:
        """Summarise what the pipeline's `add` returned."""
        if added.reading is None:
            return cls(dataset, 0, labels)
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
            has_model=any(model.train.dataset == dataset for model in params.models.values()),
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
        if self.retuned_models:
            lines.append(
                f"{', '.join(self.retuned_models)}: the recipe is now `tuned`. "
                "Set train.minutes in params.yaml for a time budget."
            )
        if not self.has_model:
            lines.append(
                f"No model trains on it yet. In params.yaml, set a model's train.dataset to {self.dataset}, "
                "or copy an entry."
            )
        return lines
