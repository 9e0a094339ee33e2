"""How much work the server takes on at once. docs/serving.md adds these up."""

from dataclasses import dataclass

from starlette.exceptions import HTTPException

MIB = 1 << 20
MOST_VIEWS = 64  # In one request for a unit.


@dataclass(frozen=True)
class Limits:
    """The limits that the options of `serve` set, and the shares that follow from them."""

    queue: int  # The most ordinary images that wait or run. Large images have as many places again.
    upload_mib: int  # The largest upload.
    memory_mib: int  # The memory for all images that are being decoded and scanned.

    @property
    def upload_bytes(self) -> int:
        """The size of the largest upload."""
        return self.upload_mib * MIB

    @property
    def all_uploads_bytes(self) -> int:
        """The memory for all uploads together, from their first byte to their answer."""
        return 8 * max(self.upload_bytes, 64 * MIB)

    @property
    def ordinary_memory_bytes(self) -> int:
        """The share of `memory_mib` that is kept for ordinary images."""
        return self.memory_mib * MIB // 4

    @property
    def large_memory_bytes(self) -> int:
        """The share of `memory_mib` that large images may take."""
        return self.memory_mib * MIB - self.ordinary_memory_bytes


def busy_error(why: str) -> HTTPException:
    """Return the 429 for a request that may well succeed later."""
    return HTTPException(429, f"{why}; send the image again", {"Retry-After": "1"})
