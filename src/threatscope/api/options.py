"""The options that say how to read a dataset. They are the `ingest` settings of params.yaml."""

import os
from typing import Any, Literal, TypedDict

from threatscope.core.errors import ThreatscopeError, UsageError

Source = str | os.PathLike[str]  # A folder, a zip or an s3:// prefix.
Split = Literal["train", "val", "test"]


class ReadOptions(TypedDict, total=False):
    """How to read a dataset's labels. docs/data.md explains each option."""

    format: str | None  # The labels' format, such as "yolo" or "coco", if the folder has several.
    context: list[str] | None  # The classes that are no threat, such as "person".
    rename: dict[str, str] | None  # From a class's name in the labels to its name here.
    group: str | None  # The column whose images stay in one split.
    unit: str | None  # The column whose images get one decision.
    slices: list[str] | None  # The columns to report by.
    table: str | None  # A CSV file with more columns for each image.
    pattern: str | None  # A regular expression on file names, whose named groups become columns.
    unlabelled: Literal["set-aside", "clean"] | None  # What an image without labels is.
    labels: Literal["model", "confirmed"] | None  # That a model made the labels, or that a person has checked them.


def ingest_settings(options: ReadOptions) -> dict[str, Any]:
    """Return the options that have a value. Raise UsageError if one is unknown or its value is not allowed."""
    from threatscope.config.datasets import Ingest

    settings = {key: value for key, value in options.items() if value}
    try:
        Ingest.parse(settings, "Options")
    except ThreatscopeError as error:
        raise UsageError(str(error)) from None
    return settings
