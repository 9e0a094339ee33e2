"""Lists and reads `s3://` addresses.

AWS's usual environment variables give the credentials, and the endpoint of any other S3-compatible store.
"""

import os
import posixpath
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any, NamedTuple

from threatscope.core.errors import ThreatscopeError
from threatscope.core.extras import describe_missing_library

CONNECTIONS = 16  # The most requests that run at one time.
_GONE_CODES = ("NoSuchKey", "PreconditionFailed")


class Object(NamedTuple):
    """One object in a listing."""

    address: str
    name: str  # The key, without the prefix that was listed.
    size: int  # In bytes.
    modified: float  # In seconds since 1970.
    etag: str


def is_address(source: str) -> bool:
    """Return whether a source is on S3, and not a local path."""
    return source.startswith("s3://")


def list_objects(address: str, any_key: bool = False) -> list[Object]:
    """Return the objects below a prefix, or else the one object that has exactly this address.

    A key that ends in a slash stands for a folder, and is left out. With `any_key`, it is kept if it has content.
    """
    bucket, key = _bucket_and_key(address)
    prefix = key.rstrip("/") + "/" if key else ""  # `scans` must not also take `scans-old`.
    with _client_for(address) as client:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        entries = [entry for page in pages for entry in page.get("Contents", [])]
        entries = [entry for entry in entries if not entry["Key"].endswith("/") or (any_key and entry["Size"])]
        if key and not entries:  # The address may name one object.
            first = client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", [])
            entries = [entry for entry in first if entry["Key"] == key]
            prefix = posixpath.dirname(key) + "/"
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
    """Write an object's content to `file`. With `etag`, an object that was replaced since its listing is refused."""
    bucket, key = _bucket_and_key(address)
    condition = {"IfMatch": etag} if etag else {}
    with _client_for(address) as client:
        shutil.copyfileobj(client.get_object(Bucket=bucket, Key=key, **condition)["Body"], file)


def first_bytes(address: str, count: int) -> bytes:
    """Return the first `count` bytes of an object, which must not be empty."""
    bucket, key = _bucket_and_key(address)
    with _client_for(address) as client:
        return client.get_object(Bucket=bucket, Key=key, Range=f"bytes=0-{count - 1}")["Body"].read()


def _bucket_and_key(address: str) -> tuple[str, str]:
    bucket, _, key = address.removeprefix("s3://").partition("/")
    return bucket, key


@contextmanager
def _client_for(address: str) -> Iterator[Any]:
    """Yield the S3 client, and turn its errors into a `ThreatscopeError` that names `address`."""
    try:
        import boto3  # noqa: F401
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError as error:
        raise ThreatscopeError(f"Reading {address} needs {describe_missing_library(error)}.") from None

    try:
        yield _client(os.environ.get("AWS_ENDPOINT_URL"))
    except (BotoCoreError, ClientError) as error:
        if isinstance(error, ClientError) and error.response["Error"].get("Code") in _GONE_CODES:
            raise ThreatscopeError(f"{address} was removed or replaced after it was listed.") from None
        raise ThreatscopeError(
            f"{address} cannot be read: {error}. Check the address and your AWS credentials."
        ) from None


@cache
def _client(_endpoint: str | None) -> Any:
    """Return the client for an endpoint. Threads share it, because making one takes longer than fetching an image."""
    import boto3
    from botocore.config import Config

    return boto3.Session().client("s3", config=Config(max_pool_connections=CONNECTIONS))
