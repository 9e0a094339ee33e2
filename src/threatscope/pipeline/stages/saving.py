"""Saves a validated dataset. Every stage that checks a dataset ends with this."""

import logging
from pathlib import Path

from threatscope.core.files import write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.summary import describe_dataset, describe_findings
from threatscope.datasets.validation.checks import stop_on_errors
from threatscope.datasets.validation.expectations import Verdicts

logger = logging.getLogger(__name__)


def save_if_valid(name: str, dataset: Dataset, verdicts: Verdicts, folder: Path, reported: int = 0) -> None:
    """Save the dataset and its expectations' verdicts in `folder`, or raise if it has errors. Log its findings.

    The first `reported` findings were logged by earlier stages, and are left out.
    """
    stop_on_errors(dataset, lambda rules: f"set datasets.{name}.validate.set_aside.rules: [{', '.join(rules)}]")
    dataset.save(folder)
    write_json(folder / "expectations.json", verdicts)
    new_findings = dataset.list_findings()[reported:]
    logger.info("\n".join([f"{name}: {describe_dataset(dataset)}", *describe_findings(new_findings)]))
