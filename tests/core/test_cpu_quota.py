import math
import os
import sys

import pytest

from threatscope.core import environment
from threatscope.core.cpu_quota import cpu_quota

from builders import write
from projects import command

V2 = "30 23 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "37 36 0:33 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
OTHERS = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n39 36 0:35 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"


def v1(group, quota):
    return {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": f"{quota}\n", f"cpu,cpuacct/{group}/cpu.cfs_period_us": "50000\n"}


CASES = {
    "v2, in a container": ("0::/", V2.format(top="/"), {"cpu.max": "150000 100000\n"}, 1.5),
    "v2, no quota": ("0::/a", V2.format(top="/"), {"a/cpu.max": "max 100000\n"}, math.inf),
    "v2, a parent has less": (
        "0::/a/b/c",
        V2.format(top="/"),
        {"a/cpu.max": "200000 100000\n", "a/b/c/cpu.max": "400000 100000\n", "other/cpu.max": "1000 100000\n"},
        2,
    ),
    "v2, a child has less": ("0::/a", V2.format(top="/"), {"cpu.max": "8000 1000", "a/cpu.max": "3000 1000"}, 3),
    "v2, an escaped name": (r"0::/a\x2db", V2.format(top=r"/a\134x2db"), {"cpu.max": "3000 1000"}, 3),
    "v2, another group's mount": ("0::/a", V2.format(top="/b"), {"cpu.max": "3000 1000"}, math.inf),
    "v1, in a container": ("3:cpuset:/\n2:cpu,cpuacct:/docker/f0", V1.format(top="/docker/f0"), v1("", 25000), 0.5),
    "v1, no quota": ("2:cpu,cpuacct:/", V1.format(top="/"), v1("", -1), math.inf),
    "v1 beside v2, a parent's": (
        "2:cpu,cpuacct:/pod/box\n1:cpuset:/\n0::/",
        V1.format(top="/") + V2.format(top="/"),
        v1("pod", 200000) | v1("pod/box", -1),
        4,
    ),
}


@pytest.mark.parametrize(("groups", "mounts", "files", "expected"), CASES.values(), ids=CASES)
def test_the_quota_is_the_least_of_the_group_and_those_above_it(tmp_path, groups, mounts, files, expected):
    write(tmp_path / "proc/self", {"cgroup": f"{groups}\n", "mountinfo": OTHERS + mounts})
    write(tmp_path / "sys/fs/cgroup", files)
    assert cpu_quota(tmp_path) == expected


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) == math.inf


@pytest.mark.parametrize(("quota", "expected"), [(0.2, 1), (1.5, 2), (3, 3), (20, 8), (math.inf, 8)])
def test_cores_are_the_quota_rounded_up_within_the_affinity(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(environment, "cpu_quota", lambda: quota)
    assert environment.cores() == expected


def test_our_thread_count_is_not_taken_for_the_users_and_the_users_stays(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(environment, "cores", lambda: 3)
    environment.limit_threads()
    assert (os.environ["OMP_NUM_THREADS"], environment.user_chose_threads()) == ("3", False)
    os.environ["OMP_NUM_THREADS"] = "5"
    environment.limit_threads()
    assert (os.environ["OMP_NUM_THREADS"], environment.user_chose_threads()) == ("5", True)


def test_opencv_and_blas_keep_to_the_quota(tmp_path):
    script = """
import os
from threatscope.core import environment
for name in [name for name in os.environ if "THREADS" in name]:
    del os.environ[name]
environment.cpu_quota = lambda: 1
environment.limit_threads()
import cv2, threadpoolctl
print({cv2.getNumThreads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())})
"""
    assert command(tmp_path, sys.executable, "-c", script).stdout == "{1}\n"
