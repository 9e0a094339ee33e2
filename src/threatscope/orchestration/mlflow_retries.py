"""How long a flow's own process waits for the end of an outage of MLflow."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from threatscope.config.tracking import BRIEF_RETRIES, RETRIES_VARIABLE

PATIENT_RETRIES = 7  # With this many, MLflow's client outlasts an outage of about four minutes.


@contextmanager
def mlflow_retries(count: int) -> Iterator[None]:
    """Have MLflow's client repeat a failed request `count` times during the block, in all threads of this process."""
    # The registry sets its default when it is imported, which may first happen inside the block.
    earlier = os.environ.get(RETRIES_VARIABLE, str(BRIEF_RETRIES))
    os.environ[RETRIES_VARIABLE] = str(count)
    try:
        yield
    finally:
        os.environ[RETRIES_VARIABLE] = earlier
