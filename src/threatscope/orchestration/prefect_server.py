"""The names of the team's work pools on the Prefect server, and clear errors for calls to that server."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect.settings import get_current_settings

from threatscope.core.errors import ThreatscopeError, UsageError

CPU_POOL = "cpu"  # Its workers run the flows.
GPU_POOL = "gpu"  # Its workers run single stages that a flow sends them.
PIPELINE_QUEUE = "pipeline"  # A queue of the CPU pool. Its flows change the project, so they take turns.


def require_prefect_url() -> str:
    """Return the address of the team's Prefect server, or raise an error if none is set."""
    url = get_current_settings().api.url
    if not url:
        raise UsageError("PREFECT_API_URL is not set. Set it to the team's server, or start one with `team up`.")
    return url


@contextmanager
def translate_prefect_errors() -> Iterator[None]:
    """Turn a failed call to Prefect in the block into an error that says what to check."""
    url = require_prefect_url()
    try:
        yield
    except httpx.HTTPError as error:
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.UNAUTHORIZED:
            advice = "Check PREFECT_API_AUTH_STRING."
        else:
            advice = "Check PREFECT_API_URL, and that the server is up."
        first_line = str(error).partition("\n")[0]
        raise ThreatscopeError(f"Prefect at {url}: {first_line}\n{advice}") from None
