"""The team's S3 bucket. It holds DVC's remote under dvc/, and what travels to and from workers under jobs/."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Self

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.processes import CommandRunner
from threatscope.pipeline.dvc import dvc_command, dvc_target, recorded_outputs, repository

REMOTE = "team"  # The bucket's name in DVC's settings.
MARKER_KEY = "threatscope-team"  # This object tells the team's bucket from an empty or a wrong one.
PATIENT_ATTEMPTS = 20  # For one request. The pauses between them add up to about three minutes.
TRANSFER_ATTEMPTS = 3  # For a whole `dvc push` or `dvc pull`.
CONNECT_SECONDS = 10
_DEFAULT_REGIONS = (None, "us-east-1", "aws-global")


class Bucket:
    """The team's bucket, reached with the AWS variables of this process. Each request gets `attempts` tries."""

    def __init__(self, name: str, attempts: int = PATIENT_ATTEMPTS) -> None:
        self.name = name
        settings = Config(retries={"mode": "standard", "total_max_attempts": attempts}, connect_timeout=CONNECT_SECONDS)
        self._client = boto3.Session().client("s3", config=settings)

    @classmethod
    def from_project(cls, project: ProjectPaths, attempts: int = PATIENT_ATTEMPTS) -> Self | None:
        """Return the bucket of the project's DVC remote `team`, or None if the project has no such remote."""
        with repository(project) as repo:
            url = repo.config["remote"].get(REMOTE, {}).get("url")
        if not url:
            return None
        return cls(url.removeprefix("s3://").partition("/")[0], attempts)

    @property
    def remote_url(self) -> str:
        """The address of DVC's remote."""
        return f"s3://{self.name}/dvc"

    def create(self) -> None:
        """Create the bucket, unless it exists."""
        with self._translate_errors():
            if self._exists():
                return
            region = self._client.meta.region_name
            if region in _DEFAULT_REGIONS:  # S3 refuses a request that names its default region.
                self._client.create_bucket(Bucket=self.name)
            else:
                self._client.create_bucket(Bucket=self.name, CreateBucketConfiguration={"LocationConstraint": region})

    def write_marker(self) -> None:
        """Mark the bucket as the team's. Call this only once it holds the project's data."""
        text = b"This bucket belongs to a threatscope team. Flows refuse a bucket without this file.\n"
        self.write(MARKER_KEY, text)

    def require_marker(self) -> None:
        """Raise an error unless `team setup` has marked this bucket. If the store is down, this waits for it."""
        if self.read(MARKER_KEY) is None:
            raise ThreatscopeError(
                f"s3://{self.name} is empty, or is not the team's bucket. Check AWS_ENDPOINT_URL; "
                "if it is right, run `threatscope team setup` where the data is."
            )

    def count_missing_files(self, project: ProjectPaths, *stages: str) -> int:
        """Return how many files of these stages' outputs, or of all outputs, the remote lacks.

        The exit status of `dvc push` cannot tell, because it also succeeds when it has no copy of a file to send.
        """
        if stages:
            targets = [dvc_target(project, stage) for stage in stages]
        else:  # With no targets, DVC would warn of each output that has not been made yet.
            targets = [str(project.root / output) for output in recorded_outputs(project)]
        with repository(project) as repo:
            states = repo.status(targets, cloud=True, remote=REMOTE).values()
        return sum(state in ("new", "missing") for state in states)

    def read(self, key: str) -> bytes | None:
        """Return an object's content, or None if there is no such object."""
        with self._translate_errors(), suppress(self._client.exceptions.NoSuchKey):
            return self._client.get_object(Bucket=self.name, Key=key)["Body"].read()
        return None

    def write(self, key: str, content: bytes) -> None:
        """Create or replace an object."""
        with self._translate_errors():
            self._client.put_object(Bucket=self.name, Key=key, Body=content)

    def keys(self, prefix: str) -> list[str]:
        """Return the keys that begin with `prefix`."""
        with self._translate_errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
            return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def delete(self, prefix: str) -> None:
        """Delete every object whose key begins with `prefix`."""
        with self._translate_errors():
            for key in self.keys(prefix):
                self._client.delete_object(Bucket=self.name, Key=key)

    def push(self, commands: CommandRunner, *arguments: str) -> None:
        """Run `dvc push` with these arguments. After a failure, wait until the store answers and try again."""
        self._transfer(commands, "push", arguments)

    def pull(self, commands: CommandRunner, *arguments: str) -> None:
        """Run `dvc pull` with these arguments. After a failure, wait until the store answers and try again."""
        advice = "\nIf files are missing from the remote, run `dvc push` where they were made."
        self._transfer(commands, "pull", arguments, advice)

    def _transfer(
        self, commands: CommandRunner, direction: Literal["push", "pull"], arguments: tuple[str, ...], advice: str = ""
    ) -> None:
        for attempt in range(1, TRANSFER_ATTEMPTS + 1):
            self.require_marker()
            try:
                commands.run(f"dvc {direction}", dvc_command(direction, "--remote", REMOTE, *arguments))
                return
            except ThreatscopeError as error:
                if attempt == TRANSFER_ATTEMPTS or commands.stopped.is_set():
                    raise ThreatscopeError(f"{error}{advice}") from None

    def _exists(self) -> bool:
        try:
            self._client.head_bucket(Bucket=self.name)
        except ClientError as error:
            if error.response["Error"]["Code"] == "404":
                return False
            raise
        return True

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            raise ThreatscopeError(
                f"s3://{self.name}: {error}\nCheck AWS_ENDPOINT_URL and the AWS credentials, and that the store is up."
            ) from None
