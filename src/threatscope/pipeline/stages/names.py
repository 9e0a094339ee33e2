"""Checks the classes and slices that a model's gate names against the data, before any time goes into training."""

from threatscope.config.service import Gate
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.slices import slice_names
from threatscope.release.gate.names import by_part


def check_gate_names(model: str, gate: Gate, dataset: Dataset) -> None:
    """The gate judges on the test split, so that is where each name must be found."""
    test = dataset.part("test")
    threats, slices = test.about.threats, list(slice_names(test))
    by_part(gate.floors.named, threats, slices, f"params.yaml: models.{model}.gate.floors.named")
    by_part(gate.margins.named, threats, slices, f"params.yaml: models.{model}.gate.margins.named")
