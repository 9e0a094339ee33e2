"""Downloads published weights. That happens only when `train.weights` names them."""

import logging
import os
import urllib.request
from pathlib import Path

from threatscope.config.networks import Network
from threatscope.core.environment import cache_folder
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically
from threatscope.models.build import traits_of

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60


def download_weights(file_name: str, network: Network) -> Path:
    """Return the path of one of the files that are published for a network's family. It is downloaded only once.

    The environment variable THREATSCOPE_WEIGHTS_URL names a mirror.
    """
    path = cache_folder() / "weights" / file_name
    if path.is_file():
        return path
    folder_url = os.environ.get("THREATSCOPE_WEIGHTS_URL") or traits_of(network).weights_url or ""
    logger.info(f"Downloading {file_name}")
    try:
        with urllib.request.urlopen(f"{folder_url.rstrip('/')}/{file_name}", timeout=TIMEOUT_SECONDS) as response:
            content = response.read()
    except (OSError, ValueError) as error:  # The latter is raised for an address that is no URL.
        raise ThreatscopeError(
            f"{file_name} cannot be downloaded ({error}). Fetch it elsewhere, and put it at {path}."
        ) from None
    write_atomically(path, content)
    return path
