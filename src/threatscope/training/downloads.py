"""Ultralytics' COCO weights, fetched only when `train.weights` names them."""

import os
import urllib.request
from pathlib import Path

from threatscope.errors import ThreatscopeError
from threatscope.files import write_whole
from threatscope.progress import say

RELEASE = "https://github.com/ultralytics/assets/releases/download/v8.4.0"


def downloaded(name: str) -> Path:
    """The file, from the cache if it is there. THREATSCOPE_WEIGHTS_URL names a mirror."""
    path = Path(os.environ["YOLO_CONFIG_DIR"]) / "weights" / name
    if not path.is_file():
        address = f"{os.environ.get('THREATSCOPE_WEIGHTS_URL', RELEASE).rstrip('/')}/{name}"
        say(f"Downloading {name}")
        try:
            with urllib.request.urlopen(address, timeout=60) as response:
                content = response.read()
        except OSError as error:
            raise ThreatscopeError(
                f"{name} cannot be downloaded ({error}). Fetch it elsewhere, and put it at {path}."
            ) from None
        write_whole(path, content)
    return path
