"""The settings of a dataset: one section for each of its stages."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from threatscope.core.errors import format_list
from threatscope.core.settings import Section, Seed, Share


class Batch(Section):
    """The settings of one delivery: a folder of images and labels that was added to the dataset in one go."""

    format: str | None = None  # A name in `datasets.formats.readers.FORMATS`. By default it is detected.
    table: str | None = None
    unlabelled: Literal["set-aside", "clean"] = "set-aside"
    # Whether a model made the labels, or a person has confirmed them. By default, the files tell.
    labels: Literal["model", "confirmed"] | None = None


class Ingest(Batch):
    """How a raw folder is read. The settings inherited from `Batch` apply to the first delivery."""

    batches: dict[str, Batch] = {}
    classes: list[str] | None = None
    context: list[str] = []
    rename: dict[str, str] = {}
    # Without these two, DICOS images get their group and their unit from their headers.
    group: str | None = None
    unit: str | None = None
    slices: list[str] = []
    pattern: str | None = None
    window: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None

    def batch(self, folder: str) -> Batch:
        """Return the settings of the delivery in `folder`. The first delivery's folder is the empty string."""
        return self.batches.get(folder, Batch()) if folder else self

    @field_validator("pattern")
    @classmethod
    def _require_named_groups(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and not re.compile(pattern).groupindex:
                raise ValueError("it names nothing. Write a named group, such as (?P<person>[^_]+).")
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error}).") from None
        return pattern

    @model_validator(mode="after")
    def _require_consistency(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("window must be [black, white], the lower value first.")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("classes names a class twice. To merge classes, use rename.")
        if self.classes and (unknown := [name for name in self.context if name not in self.classes]):
            raise ValueError(f"context names {format_list(unknown)}, but the classes are {format_list(self.classes)}.")
        return self


class Expectation(Section):
    """One of Great Expectations' expectations, on one of a dataset's tables."""

    expect: str
    table: Literal["images", "boxes", "classes"]
    arguments: dict[str, Any] = {}
    severity: Literal["error", "warning"] = "error"


class SetAside(Section):
    """The images to take out of use: by a file name or a glob, or by a rule that they break."""

    files: list[str] = []
    rules: list[str] = []


class Validate(Section):
    """What to set aside, and the user's own expectations of the dataset as it was read."""

    set_aside: SetAside = SetAside()
    expectations: list[Expectation] = []


class Split(Section):
    """The shares of the validation and test splits, and whether splits that came with the data are kept."""

    val: Share = 0.15
    test: Share = 0.15
    supplied: bool = True
    model_chosen: Literal["train", "any"] = "train"  # Where the images that a model chose may go.
    seed: Seed = 0
    expectations: list[Expectation] = []

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.val + self.test >= 1:
            raise ValueError("val and test leave nothing to train on. They must add up to less than 1.")
        return self


class Balance(Section):
    """Whether training images with and without a threat are resampled to equal counts."""

    enabled: bool = False
    seed: Seed = 0


class Bootstrap(Section):
    """The α-R bootstrap, which joins `alpha` resamples of the training images. None turns it off."""

    alpha: Annotated[int, Field(ge=1, le=100)] | None = None
    seed: Seed = 0


class Denoise(Section):
    """The side of the Wiener filter's window, in pixels. None turns the filter off."""

    wiener: Annotated[int, Field(ge=3, le=31)] | None = None

    @field_validator("wiener")
    @classmethod
    def _require_odd_size(cls, size: int | None) -> int | None:
        if size is not None and size % 2 == 0:
            raise ValueError(f"{size} is even, but the filter needs a centre pixel. Use an odd size.")
        return size


class DatasetSettings(Section):
    """One dataset's entry in params.yaml.

    Every section must be present, if only as `{}`, because DVC watches each by name.
    """

    ingest: Ingest
    validation: Validate = Field(alias="validate")
    split: Split
    balance: Balance
    bootstrap: Bootstrap
    denoise: Denoise
    terms: str | None = None  # Who made the data, and what it may be used for. It goes on the model cards.
