"""How a version is named. Nothing here needs MLflow."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from threatscope.core.errors import UsageError
from threatscope.release.audit_log.entries import Entry

CHAMPION, CHALLENGER = "champion", "challenger"
REFERENCE = re.compile(r"([A-Za-z0-9][\w-]*)(?:@([\w-]+)|/([0-9]{1,9}))?")


class Reference(NamedTuple):
    """NAME, NAME@ALIAS or NAME/VERSION. In place of an alias, the start of a bundle's hash may stand."""

    name: str
    alias: str | None = None
    number: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        if not (parts := REFERENCE.fullmatch(text)):
            raise UsageError(f"{text} is no bundle's folder, and not NAME, NAME@ALIAS or NAME/VERSION.")
        return cls(parts[1], parts[2], int(parts[3]) if parts[3] else None)

    @property
    def is_bare(self) -> bool:
        return self.alias is None and self.number is None

    @property
    def is_champion(self) -> bool:
        return self.is_bare or self.alias == CHAMPION


@dataclass(frozen=True)
class Version:
    """A bundle under a model's name. The bundle's hash identifies it, and the number is its label."""

    name: str
    number: int
    tags: Mapping[str, str]
    run_id: str | None = None  # Known only for a version that was read from a store.

    @classmethod
    def from_entry(cls, entry: Entry) -> "Version":
        hashes = {"bundle_sha256": entry.bundle_sha256} if entry.bundle_sha256 else {}
        return cls(entry.model, entry.version or 0, entry.tags | hashes)

    @property
    def sha256(self) -> str | None:
        """None for a version that threatscope did not register."""
        return self.tags.get("bundle_sha256")

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"
