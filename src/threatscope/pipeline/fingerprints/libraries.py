"""Which libraries compute a stage's result, and which versions of them are installed."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

# Each library's import name, and the distributions that may supply it. One that is not listed here counts too.
DISTRIBUTIONS = {
    "albucore": ["albucore"],
    "albumentations": ["albumentations"],
    "av": ["av"],
    "bs4": ["beautifulsoup4"],
    "cv2": ["opencv-python-headless", "opencv-python", "opencv-contrib-python-headless", "opencv-contrib-python"],
    "defusedxml": ["defusedxml"],
    "great_expectations": ["great-expectations"],
    "hotcoco": ["hotcoco"],
    "imagecodecs": ["imagecodecs"],
    "nncf": ["nncf"],
    "numpy": ["numpy"],
    "onnx": ["onnx"],
    "onnxruntime": ["onnxruntime", "onnxruntime-gpu"],
    "openvino": ["openvino"],
    "orjson": ["orjson"],
    "pandas": ["pandas"],
    "PIL": ["pillow"],
    "polars": ["polars"],
    "pydantic": ["pydantic"],
    "pydicom": ["pydicom"],
    "ruamel": ["ruamel.yaml"],
    "scipy": ["scipy"],
    "simplejpeg": ["simplejpeg"],
    "supervision": ["supervision"],
    "thop": ["ultralytics-thop"],
    "tifffile": ["tifffile"],
    "timm": ["timm"],
    "torch": ["torch"],
    "torchvision": ["torchvision"],
    "ultralytics": ["ultralytics-opencv-headless", "ultralytics"],
}
# What computes on behalf of a library, or of a part of one, without an import of ours.
UNDERNEATH = {
    "albumentations": ["albucore", "cv2", "numpy"],
    "great_expectations": ["pandas"],
    "nncf": ["openvino", "numpy", "scipy"],
    "scipy": ["numpy"],
    "supervision": ["cv2", "numpy"],
    "tifffile": ["imagecodecs"],
    "timm": ["torch", "torchvision"],
    "torch.onnx": ["onnx"],
    "torchvision": ["torch"],
    "ultralytics": ["torch", "torchvision"],
}
# These only record, display or transport what others have computed.
NOT_COMPUTING = {
    *("mlflow", "dvc", "prefect", "safetensors", "filelock", "sqlalchemy", "psycopg", "pydantic_core"),
    *("rich", "typer", "jinja2", "markupsafe", "matplotlib"),
    *("boto3", "botocore", "s3fs", "httpx", "requests", "urllib3"),
    "psutil",  # It measures the machine's load.
}
# These decide how users' label files are read. After `ingest` they only read back what we wrote ourselves.
LABEL_PARSERS = {"orjson", "pydantic", "ruamel", "bs4", "defusedxml"}


class InstalledLibrary(NamedTuple):
    """A library's usual name for pip, its version without a build tag such as `+cpu`, and its `.dist-info` folder.

    The name and the version are the same for every build, so a coordinator agrees with a worker that has a GPU.
    """

    name: str
    version: str
    metadata_folder: Path | None


def computing_libraries(dotted_names: Iterable[str], reads_labels: bool = False) -> list[str]:
    """Return the sorted import names of the libraries that compute for code which uses `dotted_names`."""
    libraries = set()
    for dotted_name in dotted_names:
        library = dotted_name.partition(".")[0]
        subpackage = ".".join(dotted_name.split(".")[:2])
        libraries |= {library, *UNDERNEATH.get(library, []), *UNDERNEATH.get(subpackage, [])}
    libraries -= NOT_COMPUTING | sys.stdlib_module_names
    return sorted(libraries if reads_labels else libraries - LABEL_PARSERS)


def find_installed(library: str) -> InstalledLibrary:
    """Return what is installed under a library's import name."""
    names = DISTRIBUTIONS.get(library) or sorted(metadata.packages_distributions().get(library, [library]))
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            distribution = metadata.distribution(name)
            # importlib has no public way to this folder, short of parsing the list of all the distribution's files.
            folder = Path(distribution._path).resolve()  # type: ignore[attr-defined]
            # `distribution.version` would parse all of the metadata, which holds the whole README.
            stated = re.search(r"^Version: *(\S+)", distribution.read_text("METADATA") or "", re.MULTILINE)
            version = stated[1] if stated else distribution.version
            return InstalledLibrary(names[0], version.partition("+")[0], folder if folder.is_dir() else None)
    return InstalledLibrary(names[0], "not installed", None)
