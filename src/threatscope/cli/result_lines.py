"""Words a result for a reader, as `scan` and `log` print it."""

from typing import Any


def result_lines(result: dict[str, Any]) -> list[str]:
    """Return a result's JSON as text: one line, and one more for each event of a video or each image of a unit."""
    name = result["unit"] if "unit" in result else result["source"]
    lines = [_line(result, name)]
    for event in result.get("events", []):
        lines.append("  " + _line(event, f"{event['start']:.2f} to {event['end']:.2f} s"))
    for image in result.get("images", []):
        lines += [f"  {line}" for line in result_lines(image)]
    return lines


def _line(result: dict[str, Any], name: str) -> str:
    """Return the decision and the name, and then the error, or else the reasons and the detections."""
    detections = [f"{detection['class']} {detection['score']:.2f}" for detection in result.get("detections", [])]
    findings = result.get("error") or ", ".join([*result["reasons"], *detections])
    return f"{result['decision']:6}  {name}  {findings}".rstrip()
