"""The team's bucket: DVC's remote under dvc/, and what travels to and from workers under jobs/."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.processes import Commands
from threatscope.pipeline.dvc import dvc_command, dvc_target, recorded_outputs, repository

REMOTE = "team"
MARKER = "threatscope-team"  # Tells the team's bucket from an empty or a wrong one.
PATIENT = 20  # Attempts, whose pauses add up to about three minutes.
TRANSFER_ATTEMPTS = 3


class Bucket:
    def __init__(self, name: str, attempts: int = PATIENT) -> None:
        self.name = name
        settings = Config(retries={"mode": "standard", "total_max_attempts": attempts}, connect_timeout=10)
        self._client = boto3.Session().client("s3", config=settings)

    @classmethod
    def of(cls, project: ProjectPaths, attempts: int = PATIENT) -> Self | None:
        with repository(project) as repo:
            url = repo.config["remote"].get(REMOTE, {}).get("url")
        return cls(url.removeprefix("s3://").partition("/")[0], attempts) if url else None

    @property
    def remote_url(self) -> str:
        return f"s3://{self.name}/dvc"

    def create(self) -> None:
        with self._speaking() as client:
            try:
                client.head_bucket(Bucket=self.name)
            except ClientError as error:
                if error.response["Error"]["Code"] != "404":
                    raise
                # S3 wants every region named but its first.
                region = {"LocationConstraint": client.meta.region_name}
                elsewhere = client.meta.region_name not in (None, "us-east-1", "aws-global")
                client.create_bucket(Bucket=self.name, **{"CreateBucketConfiguration": region} if elsewhere else {})

    def verify(self) -> None:
        if self.read(MARKER) is None:
            raise ThreatscopeError(
                f"s3://{self.name} is empty, or is not the team's bucket. Check AWS_ENDPOINT_URL; "
                "if it is right, run `threatscope team setup` where the data is."
            )

    def lacks(self, project: ProjectPaths, *targets: str) -> int:
        """How many files of these stages' outputs, or of all. `dvc push` succeeds even when it has nothing to send."""
        # Left to itself, DVC warns of each output that has not been made yet.
        wanted = [dvc_target(project, target) for target in targets] or [
            str(project.root / output) for output in recorded_outputs(project)
        ]
        with repository(project) as repo:
            return sum(state in ("new", "missing") for state in repo.status(wanted, cloud=True, remote=REMOTE).values())

    def read(self, key: str) -> bytes | None:
        with self._speaking() as client, suppress(client.exceptions.NoSuchKey):
            return client.get_object(Bucket=self.name, Key=key)["Body"].read()
        return None

    def write(self, key: str, content: bytes) -> None:
        with self._speaking() as client:
            client.put_object(Bucket=self.name, Key=key, Body=content)

    def keys(self, prefix: str) -> list[str]:
        with self._speaking() as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
            return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def delete(self, prefix: str) -> None:
        with self._speaking() as client:
            for key in self.keys(prefix):
                client.delete_object(Bucket=self.name, Key=key)

    def transfer(self, commands: Commands, log: Callable[[str], None], direction: str, *arguments: str) -> None:
        """`dvc push` or `dvc pull`, tried again once the store answers."""
        for attempt in range(1, TRANSFER_ATTEMPTS + 1):
            self.verify()
            try:
                commands.run(f"dvc {direction}", dvc_command(direction, "--remote", REMOTE, *arguments), log)
                return
            except ThreatscopeError as error:
                if attempt == TRANSFER_ATTEMPTS or commands.stopped.is_set():
                    advice = "\nIf files are missing from the remote, run `dvc push` where they were made."
                    raise ThreatscopeError(f"{error}{advice * (direction == 'pull')}") from None

    @contextmanager
    def _speaking(self) -> Iterator[Any]:
        try:
            yield self._client
        except (BotoCoreError, ClientError) as error:
            raise ThreatscopeError(
                f"s3://{self.name}: {error}\nCheck AWS_ENDPOINT_URL and the AWS credentials, and that the store is up."
            ) from None
