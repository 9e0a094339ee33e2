"""The trained model, and the data that it is packaged on."""

import pytest

from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.runtime.bundle import Bundle


@pytest.fixture(scope="module")
def bundle(trained):
    return Bundle.load(trained.model("gema").bundle)


@pytest.fixture(scope="module")
def bags(trained):
    return sorted((trained.raw("xray") / "images").iterdir())[:40]


@pytest.fixture(scope="module")
def dataset(trained):
    return Dataset.load(trained.derived("xray", "split"))


@pytest.fixture(scope="module")
def images(trained):
    return Shards(trained.derived("xray", "original"))
