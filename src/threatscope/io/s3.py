"""Reads `s3://` addresses. AWS's own variables give the credentials, and the endpoint of another store."""

import os
import posixpath
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any, NamedTuple

from threatscope.core.errors import ThreatscopeError

CONNECTIONS = 16
_GONE = ("NoSuchKey", "PreconditionFailed")


class Object(NamedTuple):
    address: str
    name: str  # Below the prefix.
    size: int
    modified: float
    etag: str


def is_address(source: str) -> bool:
    return source.startswith("s3://")


def list_objects(address: str, any_key: bool = False) -> list[Object]:
    """Those below a prefix, or the one that has this very address.

    A key that ends in a slash stands for a folder, and is left out. With `any_key`, it is kept if it has content.
    """
    bucket, key = _parts(address)
    prefix = key and key.rstrip("/") + "/"  # `scans` must not also take `scans-old`.
    with _reading(address) as client:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        entries = [entry for page in pages for entry in page.get("Contents", [])]
        entries = [entry for entry in entries if not entry["Key"].endswith("/") or (any_key and entry["Size"])]
        if key and not entries:
            first = client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", [])
            entries, prefix = [entry for entry in first if entry["Key"] == key], posixpath.dirname(key) + "/"
    return [
        Object(
            f"s3://{bucket}/{entry['Key']}",
            entry["Key"].removeprefix(prefix),
            entry["Size"],
            entry["LastModified"].timestamp(),
            entry.get("ETag", ""),
        )
        for entry in entries
    ]


def download(address: str, file: IO[bytes], etag: str = "") -> None:
    """With `etag`, an object that has been replaced since it was listed is refused."""
    bucket, key = _parts(address)
    condition = {"IfMatch": etag} if etag else {}
    with _reading(address) as client:
        shutil.copyfileobj(client.get_object(Bucket=bucket, Key=key, **condition)["Body"], file)


def first_bytes(address: str, count: int) -> bytes:
    """The beginning of an object that is not empty."""
    bucket, key = _parts(address)
    with _reading(address) as client:
        return client.get_object(Bucket=bucket, Key=key, Range=f"bytes=0-{count - 1}")["Body"].read()


def _parts(address: str) -> tuple[str, str]:
    bucket, _, key = address.removeprefix("s3://").partition("/")
    return bucket, key


@contextmanager
def _reading(address: str) -> Iterator[Any]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield _client(os.environ.get("AWS_ENDPOINT_URL"))
    except (BotoCoreError, ClientError) as error:
        if isinstance(error, ClientError) and error.response["Error"].get("Code") in _GONE:
            raise ThreatscopeError(f"{address} was removed or replaced after it was listed.") from None
        raise ThreatscopeError(
            f"{address} cannot be read: {error}. Check the address and your AWS credentials."
        ) from None


@cache
def _client(_endpoint: str | None) -> Any:
    """One for each endpoint, shared by threads: making one takes longer than fetching an image."""
    import boto3
    from botocore.config import Config

    return boto3.Session().client("s3", config=Config(max_pool_connections=CONNECTIONS))
