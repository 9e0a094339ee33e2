"""What Prefect adds to a stage: a whole flow, start-up and pushing included, less `dvc repro` of the same stages.

It runs against the team of the tests, so `initdb`, `postgres` and `weed` must be on PATH.
"""

import os
import shutil
import sys
import time
from pathlib import Path

MOST_LOCAL_SECONDS, MOST_REMOTE_SECONDS = 3, 30
LOCAL = ["prepare", *(f"{stage}@xray" for stage in ("ingest", "validate", "split", "balance", "bootstrap", "denoise"))]


def run():
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    from teams import Team

    with Team() as team:
        team.shell("threatscope", "team", "setup")
        team.start_worker("gpu", "gpu-1")
        team.wait_for_workers()
        plain = shutil.copytree(team.project.root, team.base / "plain", symlinks=True)

        def seconds(*command, **options):
            started = time.perf_counter()
            team.shell(*command, **options)
            return round(time.perf_counter() - started, 1)

        times = {
            kind: {
                "dvc": seconds("dvc", "repro", *stages, folder=plain),
                "flow": seconds(sys.executable, "flows/pipeline.py", *stages),
            }
            for kind, stages in (("local", LOCAL), ("remote", ["train@gema"]))
        }
        assert len(team.runs("stage")) == 1
    local, remote = (times[kind]["flow"] - times[kind]["dvc"] for kind in times)
    added = {"local": round(local / len(LOCAL), 1), "remote": round(remote, 1)}
    met = added["local"] <= MOST_LOCAL_SECONDS and added["remote"] <= MOST_REMOTE_SECONDS
    return {"met": met, "added_seconds_a_stage": added, "seconds": times}
