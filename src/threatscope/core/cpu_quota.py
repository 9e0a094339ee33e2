"""Reads the CPU quota that Linux's control groups give this process, as `docker run --cpus` or systemd sets it.

joblib's `cpu_count` reads only the top group, so it misses the quota of a systemd unit or of a container that has no
cgroup namespace of its own.
"""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """Return the quota in cores: the least of the process's group and the groups above it. Infinity if there is none.

    `root` is the folder that holds `proc` and `sys`.
    """
    return min(map(_quota_of_group, _group_folders(root)), default=math.inf)


def _group_folders(root: Path) -> Iterator[Path]:
    """Yield the folders of the process's group and of its visible ancestors, for cgroup v1 and v2."""
    groups = {}  # By the type of the file system that shows them.
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(group)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(group)

    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        own_group = groups.get(file_system.partition(" ")[0])
        if own_group is None:
            continue
        top_group, mount_point = mount.split(" ")[3:5]
        top_group = top_group.replace(r"\040", " ").replace(r"\134", "\\")  # systemd's names have backslashes.
        if own_group.is_relative_to(top_group):
            inside = own_group.relative_to(top_group)
            yield from (root / mount_point.lstrip("/") / level for level in [inside, *inside.parents])


def _quota_of_group(folder: Path) -> float:
    """Return one group's own quota, in cores. Its files give the microseconds that it may use, and their period."""
    values = _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
    match values.split():
        case [quota, period] if quota.isdigit():  # Without a quota, v2 says `max` and v1 says -1.
            return int(quota) / int(period)
    return math.inf


def _read(path: Path) -> str:
    """Return a file's text, or nothing if this system or this group has no such file, or hides it."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
