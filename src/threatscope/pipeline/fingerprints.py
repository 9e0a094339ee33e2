"""Lets DVC see what lies outside a project: the installed code, donor weights and the tracking store.

One output of the `prepare` stage is a link to the installed package, so it runs whenever that changes. It writes a
hash for each stage, over the modules that the stage imports. The hashes are the same on every machine, and a
change in `nn/` retrains without redoing the data.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError, without_credentials
from threatscope.core.files import sha256_of, write_atomically

PACKAGE = Path(__file__).resolve().parent.parent
STAGES = (
    "ingest",
    "validate",
    "split",
    "balance",
    "bootstrap",
    "denoise",
    "report",
    "train",
    "package",
    "evaluate",
    "register",
    "trial",
)
_IMPORT = re.compile(r"^\s*from threatscope\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def code_hash(stage: str) -> str:
    return sha256_of(*sources(stage))


def sources(stage: str) -> list[Path]:
    reached, waiting = set(), [PACKAGE / "pipeline" / "stages" / f"{stage}.py"]
    while waiting:
        if (module := waiting.pop()) not in reached:
            reached.add(module)
            waiting += _needs(module)
    return sorted(reached)


@cache
def _needs(module: Path) -> list[Path]:
    """The modules that one imports, and its page template. Ruff keeps all imports in the form that this reads."""
    paths = [module.with_suffix(".html")]
    for package, names in _IMPORT.findall(module.read_text(encoding="utf-8")):
        base = PACKAGE.joinpath(*package.split("."))
        paths += [base.with_suffix(".py"), *(base / f"{name}.py" for name in re.findall(r"\w+", names))]
    return [path for path in paths if path.is_file()]


def write_stamps(project: ProjectPaths) -> None:
    link_package(project)
    for stage in STAGES:
        content, path = f"{code_hash(stage)}\n".encode(), project.stamp(stage)
        if not path.is_file() or path.read_bytes() != content:
            write_atomically(path, content)


def link_package(project: ProjectPaths) -> None:
    _link(project.local / "package", PACKAGE)


def donor_file(project: ProjectPaths, settings: Train) -> Path | None:
    """The file that `train.weights` names, unless it names a download or a registered version."""
    if not settings.weights:
        return None
    path = project.main / Path(settings.weights).expanduser()
    path = path / "model.safetensors" if path.is_dir() else path
    if path.is_file() or settings.published_weights or settings.registered_weights:
        return path if path.is_file() else None
    raise ThreatscopeError(
        f"train.weights is {settings.weights}, which does not exist. "
        "Give a file, a bundle's folder, NAME@champion, a name such as yolov8n.pt, or coco."
    )


def link_donors(project: ProjectPaths, models: Mapping[str, Train]) -> None:
    """DVC has no optional dependencies, so each model has this file: a link to its donor, or a blank."""
    folder = project.local / "weights"
    folder.mkdir(parents=True, exist_ok=True)
    for unused in [path for path in folder.iterdir() if path.name not in models]:
        unused.unlink()
    for name, settings in models.items():
        _link(folder / name, donor_file(project, settings))


def _link(path: Path, target: Path | None) -> None:
    if path.exists() and (path.readlink() if path.is_symlink() else None) == target:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(f".{path.name}.{os.getpid()}")
    if target:
        new.symlink_to(target)
    else:
        new.write_text("none\n")
    new.replace(path)


def tracking_uri(project: ProjectPaths, settings: Tracking) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or settings.uri or sqlite_uri(project.database)


def sqlite_uri(database: Path) -> str:
    """SQLAlchemy decodes percent signs in the path, and takes a question mark for the start of options."""
    return "sqlite:///" + str(database).replace("%", "%25").replace("?", "%3F")


def database_of(uri: str) -> Path | None:
    """The file that an address names, if it is SQLite's."""
    if not uri.startswith("sqlite:///"):
        return None
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])).absolute()


def tracking_server(project: ProjectPaths, settings: Tracking) -> str:
    if not (uri := tracking_uri(project, settings)).startswith(("http://", "https://")):
        raise ThreatscopeError(
            "A team needs an MLflow server. Set MLFLOW_TRACKING_URI, or tracking.uri, to its address."
        )
    return without_credentials(uri).rstrip("/")


def store_stamp(project: ProjectPaths) -> Path:
    """An output of `register`, which therefore runs again once the file is gone."""
    return project.root / "mlruns" / "store-id"


def stamp_store(project: ProjectPaths, uri: str, identity: str) -> None:
    write_atomically(store_stamp(project), f"{_hidden(uri)} {identity}\n".encode())


def forget_other_store(project: ProjectPaths, uri: str, identity: str = "") -> None:
    """Drop the stamp if the store is another or a new one. Only an open store can give its `identity`."""
    stamp, database = store_stamp(project), database_of(uri)
    deleted = database and not database.exists()
    if stamp.is_file() and (deleted or not stamp.read_text().startswith(f"{_hidden(uri)} {identity}")):
        stamp.unlink()


def _hidden(uri: str) -> str:
    return hashlib.sha256(uri.encode()).hexdigest()[:16]  # It may hold a password.
