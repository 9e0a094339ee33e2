"""Downloads published weights. That happens only when `train.weights` or `train.backbone` names them."""

import logging
import multiprocessing
import os
import shutil
import urllib.request
from http.client import HTTPException
from multiprocessing.pool import ThreadPool
from pathlib import Path

from filelock import FileLock

from threatscope.config.networks import Network
from threatscope.core.environment import cache_folder
from threatscope.core.errors import ThreatscopeError, without_credentials
from threatscope.models.pretrained import read_pretrained
from threatscope.models.publications import find_publication

logger = logging.getLogger(__name__)

ANSWER_SECONDS = 15  # For the answer to begin.
STALL_SECONDS = 60  # For each further part of it.


def download_weights(file_name: str, network: Network) -> Path:
    """Return the path of the file that `Train.published_weights` names. It is downloaded only once.

    The environment variable THREATSCOPE_WEIGHTS_URL names a mirror, which holds each file under `file_name`.
    """
    path = cache_folder() / "weights" / file_name
    if path.is_file():
        return path
    # urllib cannot use a password in an address, and would repeat it in its errors.
    mirror = without_credentials(os.environ.get("THREATSCOPE_WEIGHTS_URL", ""))
    url = f"{mirror.rstrip('/')}/{file_name}" if mirror else find_publication(file_name, network).url
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.is_file():  # Another process may have held the lock.
                _download(url, path)
    except (OSError, HTTPException, ValueError) as error:  # The last is also raised for an address that is no URL.
        setting = "train.backbone" if network.backbone else "train.weights"
        raise ThreatscopeError(
            f"{url} cannot be downloaded ({error}). Fetch it elsewhere and put it at {path}, or name the file in "
            f"train.weights, or a mirror in THREATSCOPE_WEIGHTS_URL. To start from scratch, remove {setting}."
        ) from None
    return path


def _download(url: str, path: Path) -> None:
    """Stream a file to the disk. It appears at `path` only once it is whole, and reads as weights."""
    logger.info(f"Downloading {url}")
    partial = path.with_name(f".partial.{path.name}")  # The next download overwrites one that a kill has left.
    try:
        # A socket's timeout does not cover the lookup of a name, and starts afresh for each of a host's addresses.
        with ThreadPool(1) as pool:
            response = pool.apply_async(urllib.request.urlopen, (url, None, STALL_SECONDS)).get(ANSWER_SECONDS)
        with response, partial.open("wb") as file:
            shutil.copyfileobj(response, file)
        read_pretrained(partial)  # Both formats record their own length, so this also finds a file that is cut short.
        partial.replace(path)
    except multiprocessing.TimeoutError:
        raise TimeoutError(f"no answer in {ANSWER_SECONDS} s") from None
    except ThreatscopeError:
        raise ValueError(f"the answer, of {partial.stat().st_size:,} bytes, is no whole file of weights") from None
    finally:
        partial.unlink(missing_ok=True)
