"""Measures what Prefect adds to a stage: the time of a whole flow, with its start-up and push, less `dvc repro`'s.

It runs against the team of the tests, so `initdb`, `postgres` and `weed` must be on PATH.
"""

import os
import shutil
import sys
import time
from pathlib import Path

MOST_LOCAL_SECONDS = 3  # Added to each stage that runs on the flow's own machine.
MOST_REMOTE_SECONDS = 30  # Added to a stage that runs on a worker.
DATA_STAGES = ("ingest", "validate", "split", "balance", "bootstrap", "denoise")
LOCAL_STAGES = ["prepare", *(f"{stage}@xray" for stage in DATA_STAGES)]
REMOTE_STAGES = ["train@gema"]


def run():
    """Return the seconds that a flow adds to a local stage and to a remote one."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    from teams import Team

    with Team() as team:
        team.shell("threatscope", "team", "setup")
        team.start_workers("gpu-1")
        copy_for_dvc = shutil.copytree(team.project.root, team.base / "plain", symlinks=True)

        def seconds_for(*command, **options):
            start = time.perf_counter()
            team.shell(*command, **options)
            return round(time.perf_counter() - start, 1)

        seconds = {}
        for kind, stages in (("local", LOCAL_STAGES), ("remote", REMOTE_STAGES)):
            seconds[kind] = {
                "dvc": seconds_for("dvc", "repro", *stages, folder=copy_for_dvc),
                "flow": seconds_for(sys.executable, "flows/pipeline.py", *stages),
            }
        assert len(team.prefect.runs("stage")) == 1
    added = {
        "local": round((seconds["local"]["flow"] - seconds["local"]["dvc"]) / len(LOCAL_STAGES), 1),
        "remote": round(seconds["remote"]["flow"] - seconds["remote"]["dvc"], 1),
    }
    met = added["local"] <= MOST_LOCAL_SECONDS and added["remote"] <= MOST_REMOTE_SECONDS
    return {"met": met, "added_seconds_a_stage": added, "seconds": seconds}
