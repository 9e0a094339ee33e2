"""Points a project's own SQLite store at its artifacts again, after the project's folder was moved or copied.

This is the only SQL that is run on MLflow's tables. MLflow stores absolute paths, also when it is given a relative one,
and neither its client nor `mlflow db` can change them. Without this, with MLflow 3.19, `models:/NAME@champion` does not
load in a moved project, and a copied project writes its artifacts into the original's folder.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

_FIND_ROOTS = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE 'file:%/mlruns'"
_PATH_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


def artifact_root(database: Path) -> str:
    """Return the address of the folder beside a SQLite store in which its artifacts lie."""
    return (database.parent / "mlruns").as_uri()


def repoint_artifacts(database: Path) -> None:
    """Replace every earlier `artifact_root` in the store by today's, in one transaction. Without any, it only reads."""
    root = artifact_root(database)
    with closing(sqlite3.connect(database)) as connection, connection:
        earlier_roots = [location for (location,) in connection.execute(_FIND_ROOTS) if location != root]
        for earlier_root in earlier_roots:
            for table, column in _PATH_COLUMNS:
                connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (earlier_root, root))
