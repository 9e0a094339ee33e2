"""How much work the server takes on at once. docs/serving.md adds these up."""

from dataclasses import dataclass

from starlette.exceptions import HTTPException

MIB = 1 << 20


@dataclass(frozen=True)
class Limits:
    queue: int
    upload_mib: int
    memory_mib: int

    @property
    def upload_bytes(self) -> int:
        """The largest upload."""
        return self.upload_mib * MIB

    @property
    def all_uploads_bytes(self) -> int:
        """All uploads together, from their first byte to their answer."""
        return 8 * max(self.upload_bytes, 64 * MIB)

    @property
    def ordinary_memory_bytes(self) -> int:
        """The share of the memory for pixels that large images cannot take."""
        return self.memory_mib * MIB // 4

    @property
    def large_memory_bytes(self) -> int:
        return self.memory_mib * MIB - self.ordinary_memory_bytes


def busy(why: str) -> HTTPException:
    """The refusal of a request that may well succeed later."""
    return HTTPException(429, f"{why}; send the image again", {"Retry-After": "1"})
