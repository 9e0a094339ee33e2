"""Keeps a model loaded, and loads another when its name comes to mean another bundle, as after a promotion."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from threatscope.runtime.detector import Detector
from threatscope.runtime.drift import Drift

logger = logging.getLogger(__name__)

STOP_SECONDS = 5.0


class LoadedModel(NamedTuple):
    """A model, with the drift statistics of the images that it has decided on."""

    detector: Detector
    drift: Drift


class ModelReloader:
    """Holds, as `current`, the model that a name means.

    A request reads `current` once and keeps it. So a change of model drops no request, and each answer names the model
    that gave it.
    """

    def __init__(self, model: str) -> None:
        # `latest` imports MLflow, which would otherwise hold up requests at the first poll.
        detector = Detector.load(model).latest()
        self.model = model
        self.current = LoadedModel(detector, Drift(detector.bundle))
        self.is_warm = False  # Whether the first model's input shapes have been compiled.
        self.is_registry_up = True  # Whether the last look-up worked.

    @contextmanager
    def kept_current(self, poll_seconds: float) -> Iterator[None]:
        """During the block, have a thread warm the model up, and then look its name up every `poll_seconds`."""
        stopped = threading.Event()
        thread = threading.Thread(target=self._keep_current, args=(poll_seconds, stopped), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join(STOP_SECONDS)  # A process that exits while OpenVINO compiles may crash.

    def _keep_current(self, poll_seconds: float, stopped: threading.Event) -> None:
        self.current.detector.warm_up()
        self.is_warm = True
        while not stopped.wait(poll_seconds):
            try:
                self._refresh()
                self.is_registry_up = True
            except Exception as error:  # Nothing that becomes of the registry may end the service.
                if self.is_registry_up:
                    logger.warning(
                        f"{self.model} cannot be looked up, so {self.current.detector.version} stays: {error}"
                    )
                self.is_registry_up = False

    def _refresh(self) -> None:
        detector = self.current.detector.latest()
        if detector is not self.current.detector:
            detector.warm_up()
            self.current = LoadedModel(detector, Drift(detector.bundle))
            logger.info(f"{self.model} is now {detector.version}.")
