"""The entries of a model's record (its audit log), and the chain of hashes that joins them.

An entry holds its own hash and that of the entry before it. So an entry cannot be changed or taken out unnoticed,
and two copies of a record agree wherever their hashes do.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, Self

import orjson
from pydantic import ValidationError

from threatscope.core.errors import ThreatscopeError
from threatscope.core.settings import Section

FORMAT = 2

Action = Literal["promote", "override", "rollback", "refused", "requested", "moved", "merged"]


class DamagedRecord(ThreatscopeError):
    """A copy of the record is not a whole chain."""


class Entry(Section):
    """One event in a model's record, such as a promotion. docs/release.md explains each action and field.

    The fields' names and order are a stored format, and the entry's hash covers their names and values.
    """

    format: int = FORMAT  # It is 1 for an entry that was made before the record was a chain.
    model: str
    number: int = 0  # The place in the record, from 1.
    action: Action
    # The version that the entry is about. Its number is a label: another store may number it differently.
    version: int | None = None
    bundle_sha256: str | None = None
    previous: int | None = None  # The champion before this entry.
    when: str = ""  # ISO 8601, in UTC.
    who: str
    reason: str | None = None
    verdict: str | None = None
    blocked_by: list[str] = []
    judgement: dict[str, Any] | None = None  # The gate's criteria and every check.
    figures: dict[str, Any] | None = None  # The version's figures on the test set that it was judged on.
    data_sha256: str | None = None
    test_sha256: str | None = None
    commit: str | None = None  # Git's HEAD when the version was trained.
    commit_matches: bool | None = None  # Whether that commit holds the version's settings and data.
    project: dict[str, Any] | None = None  # Git's HEAD and the uncommitted files when the entry was made.
    provenance: dict[str, str] = {}  # The SHA-256 of each file that was registered with the bundle.
    tags: dict[str, str] = {}  # The version's tags, so that a new store can be given it again.
    shared_store: bool = False  # Whether the entry was made against another store than the project's own.
    set_aside: list[dict[str, Any]] = []  # For `merged`: the entries of the fork that was not kept.
    parent_sha256: str | None = None  # The hash of the entry before this one.
    sha256: str = ""

    def chained_after(self, entries: Sequence["Entry"]) -> Self:
        """Return this entry as the next of `entries`: numbered, dated unless it has a date, and hashed."""
        fields = self.model_dump() | {
            "number": len(entries) + 1,
            "when": self.when or datetime.now(UTC).isoformat(timespec="microseconds"),
            "parent_sha256": entries[-1].sha256 if entries else None,
        }
        fields = orjson.loads(orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY))  # As it will be read back.
        return self.model_validate(fields | {"sha256": _hash(fields)})

    def as_json(self) -> dict[str, Any]:
        """Return exactly the fields that were hashed, and the hash."""
        return self.model_dump(exclude_unset=True)

    def encode(self) -> bytes:
        """Return the content of the entry's file."""
        return orjson.dumps(self.as_json(), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)

    @staticmethod
    def decode(content: bytes, source: object) -> "Entry":
        """Read an entry that came from `source`, and check its hash. Line ends and indentation do not count."""
        try:
            return _parse_and_verify(content)
        except ThreatscopeError as error:
            raise type(error)(f"{source}: {error}") from None


def entry_file_name(number: int) -> str:
    """Return the name of the file of the entry with this number."""
    return f"{number:06}.json"


@lru_cache(maxsize=4096)  # Most entries are read from two folders, and a server reads them every few seconds.
def _parse_and_verify(content: bytes) -> Entry:
    """Return the entry in a file's bytes. Raises DamagedRecord if it is malformed or does not match its hash."""
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise DamagedRecord("it is not an entry of the record. It may hold an unresolved merge.")
    refuse_newer_entry(fields.get("format"), "it")
    if fields.get("sha256") != _hash(fields):
        raise DamagedRecord("it has been edited, because its content does not have the hash that it states.")
    try:
        return Entry.model_validate(fields)
    except ValidationError:
        raise DamagedRecord("it does not have the fields of an entry.") from None


def refuse_newer_entry(stored_format: object, source: object) -> None:
    """Raise an error that names `source` if a later threatscope wrote it, in a format that this one cannot read."""
    if isinstance(stored_format, int) and stored_format > FORMAT:
        raise ThreatscopeError(f"{source} is in a newer format. Upgrade threatscope.")


def _hash(fields: Mapping[str, Any]) -> str:
    """Return the SHA-256 of all fields but `sha256`, as compact ASCII JSON with sorted keys."""
    content = {key: value for key, value in fields.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def check_chain(entries: Sequence[Entry], model: str, source: object) -> None:
    """Raise DamagedRecord unless each entry is about `model` and names the one before it."""
    parent_sha256 = None
    for number, entry in enumerate(entries, 1):
        if entry.model != model:
            raise DamagedRecord(f"{source}: entry {number} belongs to the record of {entry.model}, not of {model}.")
        if entry.number != number or entry.parent_sha256 != parent_sha256:
            raise DamagedRecord(f"{source}: entry {number} does not follow the entry before it.")
        parent_sha256 = entry.sha256


def common_length(first: Sequence[Entry], second: Sequence[Entry]) -> int:
    """Return how many entries two chains share before they fork."""
    return sum(ours.sha256 == theirs.sha256 for ours, theirs in zip(first, second, strict=False))


def covers(chain: Sequence[Entry], other: Sequence[Entry]) -> bool:
    """Return whether `chain` has every entry of `other`, in its own line or set aside by a merge."""
    # An entry's hash depends on all the entries before it, so the last one stands for the whole chain.
    return not other or has_entry(chain, other[-1].sha256)


def has_entry(chain: Sequence[Entry], sha256: str) -> bool:
    """Return whether `chain` has the entry with this hash, in its own line or set aside by a merge."""
    hashes = set()
    for entry in chain:
        hashes.add(entry.sha256)
        hashes.update(_set_aside_hashes(entry.set_aside))
    return sha256 in hashes


def _set_aside_hashes(set_aside: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the hashes of entries that a merge has set aside, and of any that those had set aside in turn."""
    for entry in set_aside:
        yield entry["sha256"]
        yield from _set_aside_hashes(entry["set_aside"])


def most_complete(copies: Sequence[list[Entry]]) -> list[Entry] | None:
    """Return the first copy that covers all the others, or None if they have forked."""
    for chain in copies:
        if all(covers(chain, other) for other in copies):
            return chain
    return None
