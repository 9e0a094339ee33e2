"""Ultralytics' COCO weights, fetched only when `train.weights` names them."""

import logging
import os
import urllib.request
from pathlib import Path

from threatscope.config.networks import Network
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically
from threatscope.models.build import traits_of

logger = logging.getLogger(__name__)


def download_weights(name: str, network: Network) -> Path:
    """The file, from the cache if it is there. THREATSCOPE_WEIGHTS_URL names a mirror."""
    path = Path(os.environ["YOLO_CONFIG_DIR"]) / "weights" / name
    if not path.is_file():
        address = (
            f"{os.environ.get('THREATSCOPE_WEIGHTS_URL', traits_of(network).weights_url or '').rstrip('/')}/{name}"
        )
        logger.info(f"Downloading {name}")
        try:
            with urllib.request.urlopen(address, timeout=60) as response:
                content = response.read()
        except OSError as error:
            raise ThreatscopeError(
                f"{name} cannot be downloaded ({error}). Fetch it elsewhere, and put it at {path}."
            ) from None
        write_atomically(path, content)
    return path
