"""Checks the classes and slices that a model's gate names against the data, before any time goes into training."""

from threatscope.config.gate import Gate
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.slices import slice_names
from threatscope.release.gate.named_settings import resolve_named_settings


def check_gate_names(model: str, gate: Gate, dataset: Dataset) -> None:
    """Raise if the gate names a class or a slice that is not in the test split, on which the gate judges."""
    test = dataset.in_split("test")
    threats = test.info.threats
    slices = list(slice_names(test))
    resolve_named_settings(gate.floors.named, threats, slices, f"params.yaml: models.{model}.gate.floors.named")
    resolve_named_settings(gate.margins.named, threats, slices, f"params.yaml: models.{model}.gate.margins.named")
