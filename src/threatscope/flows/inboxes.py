"""Adds new data from an inbox: a folder or an S3 prefix where labelled images keep arriving."""

import logging
from contextlib import chdir
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel

from threatscope.config.paths import ProjectPaths
from threatscope.core.settings import Name
from threatscope.flows.pipeline import Pipeline

if TYPE_CHECKING:
    from threatscope.api.deliveries import Delivery

logger = logging.getLogger(__name__)


class Inbox(BaseModel, extra="forbid"):
    """A folder or an s3:// prefix, with the options of `threatscope add` that may differ between deliveries."""

    dataset: Name
    source: str
    format: str | None = None
    table: str | None = None  # A file of the delivery, or else a path from the project's folder.
    unlabelled: Literal["set-aside", "clean"] | None = None


def take_in(pipeline: Pipeline, inbox: Inbox) -> "Delivery | None":
    """Add an inbox's files to its dataset, and return what was added.

    If the inbox is empty, or its listing is one that was added before, this downloads nothing and returns None.
    """
    from threatscope.pipeline.project.inbox import inbox_fingerprint, record_added, refuse_replacing_sample, was_added

    paths = ProjectPaths(pipeline.project.root)
    fingerprint = inbox_fingerprint(inbox.source)
    if fingerprint is None or was_added(paths, inbox.dataset, fingerprint):
        return None
    refuse_replacing_sample(paths, inbox.dataset)
    with chdir(paths.root):  # `add` looks for `table` in the current folder, which need not be the project's.
        delivery = pipeline.project.add(
            inbox.dataset,
            inbox.source,
            best_start=False,  # Nobody is there to agree to another model, or to a download.
            format=inbox.format,
            table=inbox.table,
            unlabelled=inbox.unlabelled,
        )
    record_added(paths, inbox.dataset, fingerprint)
    logger.info(str(delivery))
    return delivery
