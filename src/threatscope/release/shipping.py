"""Writes a model's champion, with its record, as the one file that a lane installs. `runtime.lane` has its format."""

import hashlib
from pathlib import Path

from threatscope.core.errors import UsageError
from threatscope.core.files import write_atomically
from threatscope.release.audit_log.record import Record
from threatscope.release.registry.names import Reference
from threatscope.runtime.lane.shipment import Contents, is_shipment


def ship_champion(record: Record, path: Path) -> tuple[Contents, str]:
    """Write the champion of `record` to `path`. Return what the file holds, and the file's SHA-256.

    An earlier shipment at `path` is replaced. Any other file is refused.
    """
    if path.exists() and not (path.is_file() and is_shipment(path)):
        raise UsageError(f"{path} exists, and is no shipment. Give another name.")
    entries = record.refresh()
    record.require_its_shared_store(entries, risk="which may have a newer champion")
    champion = record.versions.resolve(Reference(record.name), entries)
    contents = Contents.match(entries, record.versions.bundle(champion))
    packed = contents.pack()
    write_atomically(path, packed)
    return contents, hashlib.sha256(packed).hexdigest()
