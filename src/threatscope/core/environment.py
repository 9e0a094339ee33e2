"""The process's surroundings: what keeps libraries off the network, and how many cores there are."""

import math
import os
from pathlib import Path

from threatscope.core.cpu_quota import cpu_quota

OFFLINE = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "ITERATIVE_DO_NOT_TRACK": "1",
    "GX_ANALYTICS_ENABLED": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
}
_OUR_THREAD_COUNT = "THREATSCOPE_DEFAULT_THREADS"  # It tells child processes that we set OMP_NUM_THREADS.


def cores() -> int:
    """Return how many cores this process was given: those that it may run on, or its CPU quota, rounded up."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, cpu_quota()))


def cache_folder() -> Path:
    """Return the user's folder for what all their projects share, such as downloaded weights."""
    return Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "threatscope"


def stay_offline() -> None:
    """Set the variables that turn our libraries' telemetry and downloads off. Call it before they are imported."""
    os.environ.update(OFFLINE)
    # Our own folder, so that an account or a tracker in the user's Ultralytics settings is never picked up.
    os.environ["YOLO_CONFIG_DIR"] = str(cache_folder())
    # Without a server Prefect starts one of its own, which takes longer than its default allows on a busy machine.
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")
    os.environ.setdefault("YOLO_VERBOSE", "false")


def limit_threads() -> None:
    """Give our libraries a thread for each core, unless the user has chosen. Call it before they are imported.

    Polars reads the CPU quota by itself, and OpenVINO is told when a model is loaded.
    """
    # For torch and NumPy's BLAS. Ultralytics sets it to 1 when it finds it unset, which would leave torch on one core.
    if not user_chose_threads():
        os.environ["OMP_NUM_THREADS"] = os.environ[_OUR_THREAD_COUNT] = str(cores())
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", str(cores()))


def user_chose_threads() -> bool:
    """Say whether OMP_NUM_THREADS is the user's own setting, and not what this process or a parent has set."""
    return os.environ.get("OMP_NUM_THREADS", "") not in ("", os.environ.get(_OUR_THREAD_COUNT))
