import io
import zipfile
from contextlib import nullcontext
from importlib.metadata import version
from unittest.mock import Mock

import pytest

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically, write_json
from threatscope.orchestration import worker
from threatscope.orchestration.library_versions import require_senders_libraries
from threatscope.orchestration.workspace import WORKSPACE_VARIABLE
from threatscope.pipeline.fingerprints.libraries import DISTRIBUTIONS, find_installed
from threatscope.pipeline.fingerprints.stages import Fingerprint


@pytest.fixture
def job(tmp_path):
    return ProjectPaths(tmp_path)


def test_the_same_installation_is_accepted_also_for_a_library_that_both_lack(job):
    libraries = [find_installed(name) for name in [*DISTRIBUTIONS, "yaml"]]
    write_atomically(job.fingerprint("train"), Fingerprint("0", libraries).text.encode())
    write_json(job.parts_fingerprint("gema", "train"), {"libraries": {"no_such_library": "not installed"}})
    require_senders_libraries(job, "train@gema")


@pytest.mark.parametrize("stage", ["train", "trial"])
def test_each_differing_library_is_named_with_both_versions(job, stage):
    write_atomically(job.fingerprint(stage), f"code: 0\nnumpy: {version('numpy')}\npillow: 1.0\nscipy: 0.1\n".encode())
    parts = job.parts_fingerprint("gema", "train") if stage == "train" else job.trial_parts_fingerprint("rates/low")
    write_json(parts, {"libraries": {"our-layers": "2.5"}})
    with pytest.raises(ThreatscopeError) as refusal:
        require_senders_libraries(job, stage)
    problem, *differences, advice = str(refusal.value).splitlines()
    assert f"did not run {stage}" in problem
    assert differences == [
        "our-layers is not installed on this worker, and 2.5 where the flow runs.",
        f"pillow is {version('pillow')} on this worker, and 1.0 where the flow runs.",
        f"scipy is {version('scipy')} on this worker, and 0.1 where the flow runs.",
    ]
    assert "constraints.txt" in advice


def test_a_worker_refuses_before_it_pulls_runs_or_writes_anything(tmp_path, monkeypatch):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr(".threatscope/code/train", "code: 0\ntorch: 1.0\n")
    bucket = Mock(**{"read.return_value": archive.getvalue()})
    commands = Mock()
    monkeypatch.setenv(WORKSPACE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(worker, "Bucket", lambda _: bucket)
    monkeypatch.setattr(worker, "CommandRunner", lambda *_: commands)
    monkeypatch.setattr(worker, "log_to_flow_run", nullcontext)
    with pytest.raises(ThreatscopeError, match=r"torch is \S+ on this worker, and 1.0 where the flow runs"):
        worker.run_stage.fn("team", "job", "train@gema", ["data/derived/xray/split"])
    assert [call[0] for call in bucket.method_calls] == ["read"]
    assert commands.method_calls == []
