"""Times a cold `dvc pull` of 20,000 images, as our shards and as loose files, from SeaweedFS on loopback."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from benchmarks.timing import time_command, write_generated_set
from threatscope.config.datasets import Ingest
from threatscope.datasets.ingestion.ingest import ingest

TARGET = 10  # Times as fast as loose files.
IMAGES = 20_000


def run():
    """Return the seconds and the number of files of both pulls, and their ratio."""
    with tempfile.TemporaryDirectory() as scratch, _object_store(Path(scratch) / "store") as endpoint:
        origin = Path(scratch) / "origin"
        worker = Path(scratch) / "worker"
        raw = write_generated_set(origin / "raw", IMAGES)
        ingest(raw, Ingest(), "raw", origin / "shards" / "original").save(origin / "shards" / "tables")
        shutil.move(raw / "images", origin / "loose")  # Without their label files, which would double the peer's time.
        time_command(origin, "dvc", "init", "--no-scm", "-q")
        time_command(origin, "dvc", "remote", "add", "-q", "-d", "store", "s3://data")
        time_command(origin, "dvc", "remote", "modify", "store", "endpointurl", endpoint)
        time_command(origin, "dvc", "add", "-q", "loose", "shards")
        time_command(origin, "dvc", "push", "-q")
        (worker / ".dvc").mkdir(parents=True)
        for name in (".dvc/config", "loose.dvc", "shards.dvc"):
            shutil.copyfile(origin / name, worker / name)
        seconds = {name: time_command(worker, "dvc", "pull", "-q", f"{name}.dvc")[0] for name in ("shards", "loose")}
        files = {name: sum(path.is_file() for path in (worker / name).rglob("*")) for name in seconds}
    ratio = round(seconds["loose"] / seconds["shards"], 1)
    return {"ratio": ratio, "target": TARGET, "met": ratio >= TARGET, "seconds": seconds, "files": files}


@contextmanager
def _object_store(folder):
    """Run SeaweedFS in `folder` during a `with` block, and yield the address of its S3 API."""
    if not shutil.which("weed"):
        sys.exit("This needs SeaweedFS's `weed` on PATH. conda-forge has it as seaweedfs.")
    folder.mkdir()
    key = "benchmark"
    secret = secrets.token_hex()
    os.environ.update(
        AWS_ACCESS_KEY_ID=key,
        AWS_SECRET_ACCESS_KEY=secret,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_DEFAULT_REGION="us-east-1",
    )
    identity = {
        "name": key,
        "credentials": [{"accessKey": key, "secretKey": secret}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", 8333)) == 0:
            sys.exit("Port 8333 is in use.")
    options = (
        "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=50 "
        "-filer.localSocket=f.sock -s3 -s3.port=8333 -s3.port.iceberg=0 -s3.localSocket=s3.sock "
        "-s3.config=identities.json"
    )
    server = subprocess.Popen(
        ["weed", "server", *options.split()], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        client = boto3.client("s3", endpoint_url="http://127.0.0.1:8333")
        for _ in range(60):
            try:
                client.create_bucket(Bucket="data")
                break
            except (BotoCoreError, ClientError):
                time.sleep(1)
        yield client.meta.endpoint_url
    finally:
        server.kill()
        server.wait()
