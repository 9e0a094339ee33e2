"""The result of the gate: its checks, its verdict, and everything that the audit log needs to defend it."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Verdict = Literal["pass", "fail", "inconclusive"]
Result = Literal["pass", "fail", "inconclusive", "unjudged"]


@dataclass(frozen=True)
class Check:
    """One of the gate's checks, with its result and the reason for that result in words."""

    name: str
    result: Result  # An unjudged check is listed, and does not block.
    reason: str
    part: str | None = None  # The class or slice that it is about, such as `class gun`.
    # If it is inconclusive: by about how many threats the test set must grow, in the same mix, to settle it.
    more_threats: int | None = None

    @classmethod
    def from_condition(cls, name: str, holds: bool, reason: str) -> "Check":
        """Return a check that passes if `holds`, and fails otherwise."""
        return cls(name, "pass" if holds else "fail", reason)

    @property
    def blocks(self) -> bool:
        """Whether this check keeps the verdict from being a pass."""
        return self.result in ("fail", "inconclusive")


class GateResult(BaseModel):
    """The verdict on one candidate, with its grounds. The audit log stores it under the key `judgement`.

    `model_dump(mode="json")` gives plain JSON with no NaN, and `model_validate` reads it back.
    """

    model_config = ConfigDict(frozen=True)

    verdict: Verdict
    checks: list[Check]  # Those that block come first.
    criteria: dict[str, Any]  # The `gate` section of params.yaml, with every default filled in.
    # The candidate on the test set: `images`, `threats` and `synthetic`.
    test_set: dict[str, Any]
    # How many judgements were made before this one, on this test set or an earlier state of it. None if nobody counts.
    test_set_uses: int | None = None
    # One for each champion, the current one first: `name`, `role` (`champion` or `earlier`) and `figures`. A figure
    # has `metric`, `scope`, `name`, `champion`, `candidate`, `change`, `bounds` (overall only) and `count`.
    comparisons: list[dict[str, Any]] = []
    # The user's own metrics: `name`, `path`, `arguments`, `code_sha256`, `value`, `interval` and `error`.
    user_metrics: list[dict[str, Any]] = []
    # If more test data would settle every check that blocks: about how many more threats that takes.
    more_threats_needed: int | None = None
    notes: list[str] = []  # What the verdict does not cover, in whole sentences.

    @property
    def what_would_settle(self) -> str | None:
        """A sentence that gives `more_threats_needed`, or None if more test data would not settle the verdict."""
        if not self.more_threats_needed:
            return None
        return (
            f"About {self.more_threats_needed:,} more test threats, in the same mix of images, "
            "would settle the verdict if the figures stay as they are."
        )
