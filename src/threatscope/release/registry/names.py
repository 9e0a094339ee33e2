"""How a model's version is named, as `gema/3` or `gema@champion`. Nothing here needs MLflow."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from threatscope.core.errors import UsageError
from threatscope.runtime.record.entries import Entry

CHAMPION = "champion"  # The alias of the version in service.
CHALLENGER = "challenger"  # The alias of the best version on validation data.
REFERENCE = re.compile(r"([A-Za-z0-9][\w-]*)(?:@([\w-]+)|/([0-9]{1,9}))?")  # Name, alias and number.
_HASH_PREFIX = re.compile("[0-9a-f]{8,64}")


class Reference(NamedTuple):
    """What a user calls a version: NAME, NAME@ALIAS or NAME/VERSION. In place of an alias, a hash's start may stand."""

    name: str
    alias: str | None = None
    number: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        """Split `text` into its parts. Raises UsageError if it has none of the three forms."""
        match = REFERENCE.fullmatch(text)
        if match is None:
            raise UsageError(f"{text} is no bundle's folder, and not NAME, NAME@ALIAS or NAME/VERSION.")
        name, alias, number = match.groups()
        return cls(name, alias, int(number) if number else None)

    @property
    def is_bare(self) -> bool:
        """Whether it is a model's name alone."""
        return self.alias is None and self.number is None

    @property
    def is_champion(self) -> bool:
        """Whether it means the version in service, as a name alone does."""
        return self.is_bare or self.alias == CHAMPION

    def is_hash_of(self, version: "Version") -> bool:
        """Return whether the alias is the start of the hash of this version's bundle, with at least 8 digits."""
        if self.alias is None or not _HASH_PREFIX.fullmatch(self.alias):
            return False
        return (version.sha256 or "").startswith(self.alias)


@dataclass(frozen=True)
class Version:
    """A bundle under a model's name. The bundle's hash identifies it, and the number is its label."""

    name: str
    number: int
    tags: Mapping[str, str]
    run_id: str | None = None  # Known only for a version that was read from a store.

    @classmethod
    def from_entry(cls, entry: Entry) -> "Version":
        """Return the version that an entry of the record is about, with the number and the tags that it had then."""
        hashes = {"bundle_sha256": entry.bundle_sha256} if entry.bundle_sha256 else {}
        return cls(entry.model, entry.version or 0, entry.tags | hashes)

    @property
    def sha256(self) -> str | None:
        """The bundle's hash. It is None for a version that threatscope did not register."""
        return self.tags.get("bundle_sha256")

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"
