"""The process's surroundings: what keeps libraries off the network, and how many cores there are."""

import os
from pathlib import Path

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


def cores() -> int:
    """Return how many cores this process may use. In a container, that can be fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
    # timm then fetches nothing through huggingface_hub. A program that imports us may want that library for itself.
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    os.environ.setdefault("YOLO_VERBOSE", "false")
    # Ultralytics sets this to 1 when it finds it unset, which would leave torch on one core.
    os.environ.setdefault("OMP_NUM_THREADS", str(cores()))
