"""The DVC pipeline as Prefect flows, with a task for each stage.

python flows/pipeline.py [STAGE ...]
"""

import sys

# First, because importing threatscope turns off Prefect's telemetry.
from threatscope import ThreatscopeError
from threatscope.flows import working_copy

# isort: split

from prefect import flow


@flow
def validate(datasets: list[str] | None = None) -> None:
    """Read, validate and split these datasets, or all."""
    with working_copy() as pipeline:
        pipeline.reproduce([f"report@{name}" for name in datasets or []] or ["report"])


@flow
def train(stages: list[str] | None = None) -> None:
    """Train, evaluate and register whatever has changed; or only these stages, such as evaluate@gema."""
    with working_copy() as pipeline:
        pipeline.reproduce(stages or [])


if __name__ == "__main__":
    try:
        train(sys.argv[1:])
    except ThreatscopeError as error:
        sys.exit(str(error))
