"""Keeps a model loaded, and changes it when its name comes to mean another bundle."""

import logging
import threading
from typing import NamedTuple

from threatscope.runtime.detector import Detector
from threatscope.runtime.drift import Drift

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    detector: Detector
    drift: Drift


class Follower:
    """A request takes `current` once and keeps it, so a change drops none, and each answer names its own model."""

    def __init__(self, model: str) -> None:
        # `latest` imports MLflow, which would otherwise hold up requests at the first poll.
        self.model, detector = model, Detector.load(model).latest()
        self.current = Loaded(detector, Drift(detector.bundle))
        self.warm, self.in_touch = False, True

    def follow(self, seconds: float, stopped: threading.Event) -> None:
        self.current.detector.warm_up()
        self.warm = True
        while not stopped.wait(seconds):
            try:
                self._refresh()
                self.in_touch = True
            except Exception as error:  # Nothing that becomes of the registry may end the service.
                if self.in_touch:
                    logger.info(f"{self.model} cannot be looked up, so {self.current.detector.version} stays: {error}")
                self.in_touch = False

    def _refresh(self) -> None:
        if (detector := self.current.detector.latest()) is not self.current.detector:
            detector.warm_up()
            self.current = Loaded(detector, Drift(detector.bundle))
            logger.info(f"{self.model} is now {detector.version}.")
