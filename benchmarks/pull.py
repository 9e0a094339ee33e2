"""A worker's cold `dvc pull` of 20,000 images: our shards against the loose files, from SeaweedFS on loopback."""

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

from benchmarks.timing import generated, timed
from threatscope.config.datasets import Ingest
from threatscope.datasets.ingestion.ingest import ingest

TARGET = 10
IMAGES = 20_000


def run():
    with tempfile.TemporaryDirectory() as scratch, _object_store(Path(scratch) / "store") as endpoint:
        origin, worker = Path(scratch) / "origin", Path(scratch) / "worker"
        raw = generated(origin / "raw", IMAGES)
        ingest(raw, Ingest(), "raw", origin / "shards" / "original").save(origin / "shards" / "tables")
        shutil.move(raw / "images", origin / "loose")  # Without their label files, which would double the peer's time.
        timed(origin, "dvc", "init", "--no-scm", "-q")
        timed(origin, "dvc", "remote", "add", "-q", "-d", "store", "s3://data")
        timed(origin, "dvc", "remote", "modify", "store", "endpointurl", endpoint)
        timed(origin, "dvc", "add", "-q", "loose", "shards")
        timed(origin, "dvc", "push", "-q")
        (worker / ".dvc").mkdir(parents=True)
        for name in (".dvc/config", "loose.dvc", "shards.dvc"):
            shutil.copyfile(origin / name, worker / name)
        seconds = {name: timed(worker, "dvc", "pull", "-q", f"{name}.dvc")[0] for name in ("shards", "loose")}
        files = {name: sum(path.is_file() for path in (worker / name).rglob("*")) for name in seconds}
    ratio = round(seconds["loose"] / seconds["shards"], 1)
    return {"ratio": ratio, "target": TARGET, "met": ratio >= TARGET, "seconds": seconds, "files": files}


@contextmanager
def _object_store(folder):
    if not shutil.which("weed"):
        sys.exit("This needs SeaweedFS's `weed` on PATH. conda-forge has it as seaweedfs.")
    folder.mkdir()
    key, secret = "benchmark", secrets.token_hex()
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
