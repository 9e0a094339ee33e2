"""Real bundles and records for lanes, from the project that a release stored."""

import tarfile
from functools import cache
from pathlib import Path

import pytest

from threatscope.runtime.bundle import WEIGHTS, Bundle
from threatscope.runtime.lane.shipment import Contents
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The project's folder. Its record is: 1 refused, 1 overridden, 2 refused, 2 overridden, and a rollback to 1."""
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).parents[2] / "stored" / "0.2.0.tar.xz") as archive:
        # Without its store and its fingerprints, opening the project takes neither MLflow nor an analysis of the code.
        left_out = ("mlruns", "mlflow.db", ".threatscope")
        members = [member for member in archive if not member.name.startswith(left_out)]
        archive.extractall(folder, members, filter="data")
    return folder


@pytest.fixture(scope="session")
def image(stored):
    return sorted(stored.glob("data/raw/xray/images/*"))[0]


@pytest.fixture(scope="session")
def bundle_of(stored, tmp_path_factory):
    """Gives the bundle of a version. They differ only in their PyTorch weights, which no test here runs."""
    released = Bundle.load(min(stored.glob("releases/gema/versions/*/bundle")))

    @cache
    def make(version):
        files = {**released.files, WEIGHTS: str(version).encode()}
        return Bundle(released.folder, released.manifest, files).save(tmp_path_factory.mktemp("bundle"))

    return make


@pytest.fixture
def record(bundle_of):
    """Gives a record with an entry for each step. A step is an action and a version, as in `promote 1`."""

    def make(*steps, start=(), model="gema"):
        entries = list(start)
        for step in steps:
            action, version = step.split()
            facts = {"version": int(version), "bundle_sha256": bundle_of(int(version)).sha256}
            entry = Entry(model=model, action=action, who="ann", when="2027-03-01T10:00:00+00:00", **facts)
            entries.append(entry.chained_after(entries))
        return entries

    return make


@pytest.fixture
def shipped(record, bundle_of, tmp_path):
    """Gives the shipment of the record that `record` makes of the same arguments."""

    def make(*steps, **options):
        entries = record(*steps, **options)
        path = tmp_path / f"{entries[-1].sha256[:8]}.zip"
        path.write_bytes(Contents.match(entries, bundle_of(history.champion(entries).version)).pack())
        return path

    return make


@pytest.fixture
def lane(tmp_path):
    return tmp_path / "lane"
