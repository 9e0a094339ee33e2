"""Describes the gate's judgement for a reader."""

from threatscope.core.display import Block, Table
from threatscope.release.gate.result import GateResult


def describe_checks(judgement: GateResult) -> list[Block]:
    """Return the checks, what would settle the verdict, and the notes. Classes and slices that pass are counted."""
    listed = [check for check in judgement.checks if not check.part or check.result != "pass"]
    rows = [[check.result, check.name, check.reason] for check in listed]
    blocks: list[Block] = [Table(["Result", "Check", "Why"], rows), ""]
    if unlisted := len(judgement.checks) - len(listed):
        blocks.append(f"Checks on classes and slices that passed: {unlisted:,}. --json lists them.")
    if judgement.what_would_settle:
        blocks.append(judgement.what_would_settle)
    return [*blocks, *judgement.notes]
