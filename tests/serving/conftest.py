import errno
import io
import json
import math
import os
from types import SimpleNamespace

import pytest

from threatscope import Detector


@pytest.fixture(scope="session")
def bundle(trained):
    return trained.model("gema").bundle


@pytest.fixture(scope="session")
def detector(bundle):
    return Detector.load(bundle)


@pytest.fixture(scope="session")
def bags(trained, detector):
    """Results for those of the sample's first bags that have no reason, by their decision."""
    results = detector.scan(sorted((trained.raw("xray") / "images").iterdir())[:60])
    judged = [result for result in results if not result.reasons]
    armed = [result for result in judged if result.decision == "alarm" and result.detections[0].score > 0.7]
    clear = [result for result in judged if result.decision == "clear" and result.score < 0.05]
    return {"alarm": armed, "clear": clear, "all": judged}


@pytest.fixture
def scan(cli, bundle, detector, monkeypatch):
    """`threatscope scan --json`, with the model loaded already and no wait for new files to settle."""
    monkeypatch.setattr(Detector, "load", lambda _: detector)
    monkeypatch.setattr("threatscope.serving.scanning.sources.SETTLE_SECONDS", 0)

    def run(*arguments):
        done = cli("scan", bundle, *arguments, "--json")
        done.results = [json.loads(line) for line in done.out.splitlines()]
        return done

    return run


@pytest.fixture
def disk(monkeypatch):
    """The decision log's disk, with `free` bytes. As a real one does, it takes a part of a write before it refuses."""
    disk = SimpleNamespace(free=math.inf)

    class LimitedFile(io.FileIO):
        def write(self, content):
            if not disk.free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            written = super().write(content[: min(disk.free, len(content))])
            disk.free -= written
            return written

    monkeypatch.setattr("threatscope.serving.decision_log.writer.FileIO", LimitedFile)
    return disk
