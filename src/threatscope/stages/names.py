"""Checks the classes and slices that a model's gate names against the data, before any time goes into training."""

from collections.abc import Collection

from threatscope.config.service import Gate
from threatscope.data.dataset import Dataset
from threatscope.data.slices import slice_names
from threatscope.errors import ThreatscopeError, listing


def names_in(gate: Gate) -> dict[str, Collection[str]]:
    """Each of the gate's settings that names classes or slices, and the names that it has."""
    return {"margins.named": gate.margins.named}


def check_gate_names(model: str, gate: Gate, dataset: Dataset) -> None:
    """The gate judges on the test split, so that is where each name must be found."""
    test = dataset.part("test")
    known = [*test.about.threats, *slice_names(test)]
    for setting, names in names_in(gate).items():
        if unknown := [name for name in names if name not in known]:
            raise ThreatscopeError(
                f"params.yaml: models.{model}.gate.{setting} has {listing(unknown)}, but the test images' classes "
                f"and slices are {listing(known, 30)}. Correct the name, or remove it."
            )
