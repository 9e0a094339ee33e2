"""Turns the decision on a unit into a DICOS Threat Detection Report. pydicom is imported only when one is needed."""

import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from threatscope.core.files import write_atomically
from threatscope.core.units import UnitResult
from threatscope.io.dicos.identity import Identity
from threatscope.runtime.detector import Detector

LONGEST_NAME = 100  # In characters, of a unit's name in a file's name.


def unit_name(identity: Identity) -> str:
    """Return the name of a DICOS image's unit: its bag's id or, if the bag has none, its scan's. It may be empty."""
    return identity.known_bag or identity.scan


def encode_threat_report(
    result: UnitResult, identities: Sequence[Identity | None], detector: Detector, started: datetime
) -> bytes:
    """Return the report's file for a unit, whose images have these `identities`, in order."""
    from threatscope.io.dicos.report import encode_report

    return encode_report(
        result.decision,
        list(zip(identities, result.images, strict=True)),
        unit=result.unit,
        model=detector.version,
        bundle_sha256=detector.bundle.sha256,
        alarm_thresholds=detector.bundle.rule.alarm,
        context=detector.manifest.context,
        started=started,
        finished=datetime.now(UTC),
    )


def save_threat_report(folder: Path, unit: str, content: bytes) -> None:
    """Write a report into `folder` under a new name, which starts with the unit's. It appears whole."""
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", unit)[-LONGEST_NAME:]
    write_atomically(folder / f"{stem}-{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(2)}.dcs", content)
