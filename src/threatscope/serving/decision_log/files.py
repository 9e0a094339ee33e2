"""Where the decision log lies, and how its files are named."""

import os
import secrets
from datetime import date, datetime
from itertools import groupby
from pathlib import Path

FOLDER_VARIABLE = "THREATSCOPE_LOG"
_PATTERN = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]T*.jsonl"


def default_folder() -> Path:
    """Return the log's folder for a command that names none."""
    if named := os.environ.get(FOLDER_VARIABLE):
        return Path(named)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "threatscope" / "decisions"


def new_file_name(now: datetime) -> str:
    """Return a name for a file that begins at `now`, in UTC. Several processes may share the folder."""
    return f"{now:%Y-%m-%dT%H%M%S}-{secrets.token_hex(4)}.jsonl"


def files_by_day(folder: Path) -> dict[date, list[Path]]:
    """Return the log's files in `folder` and below it, oldest first. A file holds entries of one day in UTC."""
    paths = sorted(folder.rglob(_PATTERN), key=lambda path: path.name)
    return {date.fromisoformat(day): list(files) for day, files in groupby(paths, lambda path: path.name[:10])}
