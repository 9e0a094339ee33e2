"""Training on several devices of one machine, with a process for each and DistributedDataParallel between them."""

import logging
import os
import sys
from contextlib import suppress
from datetime import timedelta
from logging.handlers import QueueHandler
from multiprocessing.queues import Queue
from pathlib import Path
from queue import Empty

import torch
from torch import distributed, multiprocessing

from threatscope.core.errors import ThreatscopeError
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job
from threatscope.training.trainer import run_trainer

logger = logging.getLogger(__name__)

ERROR_FILE = "error.txt"  # A process that stops for a reason that the user can mend writes its message here.
LOG_POLL_SECONDS = 0.2
WAIT_LIMIT = timedelta(hours=3)  # The other processes wait while the first validates.


def train_in_processes(job: Job, cache: ImageCache, scratch: Path) -> None:
    """Train with a process for each device, and wait for them. They meet through files in `scratch`.

    What they log reaches this process's logging, as if it had trained by itself.
    """
    count = job.settings.devices
    gpus = torch.cuda.device_count()
    if 0 < gpus < count:
        raise ThreatscopeError(f"{job.label}: train.devices is {count}, but this machine has {gpus} GPUs.")
    log_queue = multiprocessing.get_context("spawn").Queue()
    arguments = (job, cache, scratch, log_queue, logger.getEffectiveLevel())
    try:
        processes = multiprocessing.spawn(_train_as_rank, arguments, count, join=False)
        while not processes.join(LOG_POLL_SECONDS):
            _relay_log(log_queue)
    except (multiprocessing.ProcessRaisedException, multiprocessing.ProcessExitedException):
        if (scratch / ERROR_FILE).is_file():
            raise ThreatscopeError((scratch / ERROR_FILE).read_text()) from None
        raise
    finally:
        _relay_log(log_queue)


def _relay_log(log_queue: "Queue[logging.LogRecord]") -> None:
    """Hand the records that wait in the queue to this process's loggers."""
    with suppress(Empty):
        while True:
            record = log_queue.get_nowait()
            logging.getLogger(record.name).handle(record)


def _train_as_rank(
    rank: int, job: Job, cache: ImageCache, scratch: Path, log_queue: "Queue[logging.LogRecord]", log_level: int
) -> None:
    """The main function of each process."""
    package_logger = logging.getLogger("threatscope")
    package_logger.addHandler(QueueHandler(log_queue))
    package_logger.setLevel(log_level)
    package_logger.propagate = False

    _join_process_group(rank, job.settings.devices, scratch)
    try:
        run_trainer(job, cache, rank=rank)
    except (ThreatscopeError, OSError) as error:
        (scratch / ERROR_FILE).write_text(str(error))
        raise
    distributed.destroy_process_group()


def _join_process_group(rank: int, count: int, scratch: Path) -> None:
    for library in ("GLOO", "NCCL"):  # All processes are on this machine, so none listens beyond it.
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    store = distributed.FileStore(str(scratch / "rendezvous"), count)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=WAIT_LIMIT)
