"""The file that says which MLflow store the `register` stage has filled.

The file is that stage's output. Deleting it makes DVC run the stage again, and so fill a new or an emptied store.
"""

import hashlib
from pathlib import Path

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import database_of
from threatscope.core.files import write_atomically


def store_identity_file(project: ProjectPaths) -> Path:
    """Return the path of the identity file, which dvc.yaml names too."""
    return project.root / "mlruns" / "store-id"


def write_store_identity(project: ProjectPaths, uri: str, identity: str) -> None:
    """Record that the store at `uri`, whose `Store.identity` is `identity`, has been filled."""
    write_atomically(store_identity_file(project), f"{_address_hash(uri)} {identity}\n".encode())


def forget_other_store(project: ProjectPaths, uri: str, identity: str = "") -> None:
    """Delete the identity file if it describes another store than the one at `uri`, or a store that was deleted.

    Only an open store can tell its `identity`. Without one, only the addresses are compared.
    """
    path = store_identity_file(project)
    if not path.is_file():
        return
    database = database_of(uri)
    is_deleted = database is not None and not database.exists()
    is_same_store = path.read_text().startswith(f"{_address_hash(uri)} {identity}")
    if is_deleted or not is_same_store:
        path.unlink()


def _address_hash(uri: str) -> str:
    """Return a short hash to store in place of the address, which may hold a password."""
    return hashlib.sha256(uri.encode()).hexdigest()[:16]
