"""Names the hardware that a detector runs on, because a speed holds for that hardware only."""

import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from threatscope.core.environment import cores
from threatscope.runtime.backends.known import is_available
from threatscope.runtime.variant import NAMED_TARGETS, Variant

CPU_INFO = Path("/proc/cpuinfo")
GPU_QUERY_SECONDS = 10


def describe_hardware(variant: Variant) -> str:
    """Return what `variant` runs on in this process, such as `8 cores of AMD EPYC 7R13, with NVIDIA L4`."""
    count = cores()
    cpu = f"{count} {'core' if count == 1 else 'cores'} of {_processor_name()}"
    if variant.device != "cpu" and is_available(NAMED_TARGETS["cuda"]):
        return f"{cpu}, with {_gpu_name()}"
    return cpu


def _processor_name() -> str:
    """Return the CPU's model, or its architecture on a system that does not give the model."""
    with suppress(OSError):
        if model := re.search(r"^model name[ \t]*:[ \t]*(\S.*)", CPU_INFO.read_text(), re.MULTILINE):
            return " ".join(model[1].split())
    return platform.machine()


def _gpu_name() -> str:
    """Return the model of the machine's GPUs. The driver is asked, because this package does not import torch."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    names: list[str] = []
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=GPU_QUERY_SECONDS)
        names = sorted(set(answer.stdout.splitlines()))
    return " or ".join(names) or "a GPU"
