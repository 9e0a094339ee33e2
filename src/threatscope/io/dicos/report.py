"""Writes a Threat Detection Report (TDR): one decision on a bag, with the objects behind it.

DICOS has no `review`, so both that and `alarm` are ALARM, and an object's flag tells them apart. The elements are those
that the reference toolkit requires. docs/dicos.md has the mapping.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from threatscope.core.decision import Decision
from threatscope.core.results import Result
from threatscope.io.dicos.elements import Elements, encode_file, format_datetime, new_uid
from threatscope.io.dicos.identity import Identity
from threatscope.io.dicos.storage_classes import REPORT, X_RAY_FOR_PROCESSING

_ALARM_DECISIONS = {"clear": "CLEAR", "review": "ALARM", "alarm": "ALARM", "error": "UNKNOWN"}
# A class with one of these names has that category. Any other is a prohibited item, `PI`.
_CATEGORIES = ("EXPLOSIVE", "CONTRABAND", "LAPTOP", "PHARMACEUTICAL")

_UID = r"(?=.{1,64}$)[0-9]+(\.[0-9]+)*"
_DATE = r"(19|2[0-9])[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])[0-5][0-9][0-5][0-9](\.[0-9]{1,6})?"
# The elements that are repeated from the image: the pattern that a value must fit, and what is written otherwise.
_REPEATED = {
    "TypeOfPatientID": ("TEXT|RFID|BARCODE|MRP", "TEXT"),
    # A report on a PERSON needs further elements, so a person is written as OTHER.
    "OOIType": ("BAGGAGE|CARGO|ANIMAL|BIO_SAMPLE", "OTHER"),
    "ScanType": ("OPERATIONAL|NON_OPERATIONAL", "OPERATIONAL"),
    "DateOfLastCalibration": (_DATE, "19700101"),
    "TimeOfLastCalibration": (_TIME, "000000"),
    **dict.fromkeys(("IssuerOfPatientID", "StudyID", "InstitutionName", "InstitutionAddress"), (".+", "unknown")),
    **dict.fromkeys(("Manufacturer", "ManufacturerModelName", "DeviceSerialNumber"), (".+", "unknown")),
    **dict.fromkeys(("SoftwareVersions", "StationName"), (".+", "unknown")),
}


class _ThreatObject(NamedTuple):
    """A region of one view that a person should look at."""

    view: int
    box_xyxy: Sequence[float]
    description: str
    category: str = "ANOMALY"
    flag: str = "THREAT"
    ability: str = "NO_INTERFERENCE"
    probability: float | None = None


def encode_report(
    decision: Decision,
    views: Sequence[tuple[Identity | None, Result]],
    *,
    unit: str,
    model: str,
    bundle_sha256: str,
    alarm_thresholds: Mapping[str, float],
    context: Sequence[str],
    started: datetime,
    finished: datetime,
) -> bytes:
    """Return the file of a report on one unit, such as a bag.

    `decision` is the unit's, and may be worse than any view's. A view has no identity if it is not DICOS or could not
    be read. `unit` names the bag unless the views agree on one. The classes in `context` are no threats, and are left
    out. Raises ValueError if `decision` is `clear` and the views are not.
    """
    results = [result for _, result in views]
    objects = list(_find_objects(results, alarm_thresholds, context))
    if decision == "clear" and (objects or {result.decision for result in results} != {"clear"}):
        raise ValueError(f"The unit {unit!r} cannot be reported as clear, because its views are not all clear.")
    if _ALARM_DECISIONS[decision] == "ALARM" and not objects:
        # A reader that only counts the objects must not take the bag for clear.
        size_wh = results[0].size_wh if results else (0, 0)
        objects = [_ThreatObject(0, [0, 0, *size_wh], decision)]

    images = [_image_reference(identity) for identity, _ in views] or [_image_reference(None)]
    milliseconds = max(0.0, 1000 * (finished - started).total_seconds())
    timing = {
        "ProcessingStartTime": format_datetime(started),
        "ProcessingEndTime": format_datetime(finished),
        "ProcessingMilliseconds": milliseconds,
    }
    # pydicos needs each parameter as NAME=VALUE, and 64 characters leave no room for the whole hash.
    parameters = [f"decision={decision}", f"bundle={bundle_sha256[:48]}"]
    summary = {
        "decision": decision,
        "unit": unit,
        "model": model,
        "bundle_sha256": bundle_sha256,
        "views": [{"decision": result.decision, "reasons": result.reasons} for result in results],
    }
    elements = {
        **_instance_elements(finished),
        **_bag_and_scanner_elements([identity for identity, _ in views if identity], unit, started),
        **_abort_elements(decision, results),
        "ReferencedStudySequence": images,
        "TDRType": "MACHINE",
        "ThreatDetectionAlgorithmAndVersion": ["threatscope", model or "unknown", *parameters],
        "TextValue": json.dumps(summary),
        "AlarmDecision": _ALARM_DECISIONS[decision],
        "AlarmDecisionTime": format_datetime(finished),
        "NumberOfTotalObjects": len(objects),
        "NumberOfAlarmObjects": len(objects),
        "TotalProcessingTime": milliseconds,
        "AdditionalScreeningPerformed": "NO",
        "ImageScaleRepresentation": 1.0,
    }
    if objects:
        elements["ThreatSequence"] = [
            {"PotentialThreatObjectID": number, **timing, **_object_elements(threat, images[threat.view])}
            for number, threat in enumerate(objects)
        ]
    return encode_file(elements)


def _find_objects(
    results: Sequence[Result], alarm_thresholds: Mapping[str, float], context: Sequence[str]
) -> Iterator[_ThreatObject]:
    """Yield each view's threats, and then an anomaly for each of its reasons for review."""
    for view, result in enumerate(results):
        for detection in result.detections:
            if detection.name in context:
                continue
            is_alarm = detection.name in alarm_thresholds and detection.score >= alarm_thresholds[detection.name]
            yield _ThreatObject(
                view,
                detection.box_xyxy,
                detection.name,
                category=detection.name.upper() if detection.name.upper() in _CATEGORIES else "PI",
                flag="HIGH_THREAT" if is_alarm else "THREAT",
                probability=detection.score,
            )
        whole_image = [0.0, 0.0, *result.size_wh]
        for reason in result.reasons:
            if reason == "opaque":
                for box_xyxy in result.opaque_boxes_xyxy or [whole_image]:
                    yield _ThreatObject(view, box_xyxy, reason, ability="SHIELD")
            else:
                yield _ThreatObject(view, whole_image, reason)


def _object_elements(threat: _ThreatObject, image: Elements) -> Elements:
    x1, y1, x2, y2 = map(float, threat.box_xyxy)
    region = {"ThreatROIBase": [x1, y1, 0.0], "ThreatROIExtents": [x2 - x1, y2 - y1, 1.0], "ThreatROIBitmap": b""}
    assessment: dict[str, str | float] = {
        "ThreatCategory": threat.category,
        "ThreatCategoryDescription": threat.description,
        "ATDAbilityAssessment": threat.ability,
        "ATDAssessmentFlag": threat.flag,
    }
    if threat.probability is not None:
        assessment["ATDAssessmentProbability"] = threat.probability
    return {
        "PTORepresentationSequence": [{"ReferencedInstanceSequence": [image], "ThreatROIVoxelSequence": [region]}],
        "ATDAssessmentSequence": [assessment],
    }


def _image_reference(identity: Identity | None) -> Elements:
    storage_class = _valid(identity.storage_class, _UID) if identity else ""
    instance = _valid(identity.instance, _UID) if identity else ""
    return {
        "ReferencedSOPClassUID": storage_class or X_RAY_FOR_PROCESSING,
        "ReferencedSOPInstanceUID": instance or new_uid(),
    }


def _instance_elements(finished: datetime) -> Elements:
    """Return the elements that name and date the report itself. It is a series of its own within the scan."""
    return {
        "SOPClassUID": REPORT,
        "SOPInstanceUID": new_uid(),
        "SeriesInstanceUID": new_uid(),
        "Modality": "TDR",
        "InstanceNumber": 1,
        "AcquisitionStatus": "SUCCESSFUL",
        **dict.fromkeys(("InstanceCreationDate", "ContentDate", "SeriesDate"), f"{finished:%Y%m%d}"),
        **dict.fromkeys(("InstanceCreationTime", "ContentTime", "SeriesTime"), f"{finished:%H%M%S.%f}"),
    }


def _bag_and_scanner_elements(identities: Sequence[Identity], unit: str, started: datetime) -> Elements:
    """Return the elements that are repeated from the first DICOS view, with stand-ins for those that it lacks."""
    bags = {identity.bag for identity in identities if identity.bag}
    scan = identities[0].scan if identities else ""
    details = {"OOIType": "BAGGAGE"}
    if identities:
        details.update((keyword, value) for keyword, value in identities[0].details.items() if value)
    repeated = {
        **_REPEATED,
        "StudyDate": (_DATE, f"{started:%Y%m%d}"),
        "StudyTime": (_TIME, f"{started:%H%M%S.%f}"),
        "FrameOfReferenceUID": (_UID, new_uid()),
    }
    return {
        **{name: _valid(details.get(name, ""), pattern) or default for name, (pattern, default) in repeated.items()},
        "PatientID": bags.pop() if len(bags) == 1 else unit.strip() or "unknown",
        "StudyInstanceUID": _valid(scan, _UID) or new_uid(),
        "PositionReferenceIndicator": "",
    }


def _abort_elements(decision: Decision, results: Sequence[Result]) -> Elements:
    """Return the elements that say whether all of the unit was scanned."""
    if any(result.decision == "error" for result in results):
        return {"AbortFlag": "ABORT", "AbortReason": "NOT_REVIEWED"}
    if decision == "error":
        return {"AbortFlag": "ABORT", "AbortReason": "INCOMPLETE_SCAN"}
    return {"AbortFlag": "SUCCESS"}


def _valid(value: str, pattern: str) -> str:
    """Return `value` if it fits `pattern`, or else "". One bad value would make the toolkit refuse the report."""
    return value if re.fullmatch(pattern, value, re.DOTALL) else ""
