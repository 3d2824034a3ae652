"""What the gate found, and the verdict that follows from it."""

from dataclasses import dataclass, field, replace
from typing import Literal

Status = Literal["failed", "not judged", "accepted", "not measured", "note", "passed"]
"""`not judged` should have been measured, and blocks. `not measured` was left out on purpose, or has no base."""

Topic = Literal["setup", "checks", "base's checks", "tolerances", "coverage", "errors", "speed", "host time", "memory"]

PASS, REGRESSION, NO_VERDICT = 0, 1, 2
OF_THE_JUDGE: tuple[Topic, ...] = ("base's checks", "tolerances", "coverage")
"""The topics whose failures --accept-judge-changes accepts."""


@dataclass(frozen=True)
class Finding:
    status: Status
    kernel: str
    """Empty for what concerns the whole run."""
    topic: Topic
    summary: str
    subject: str = ""
    """The test, benchmark or row."""
    detail: str = ""
    figures: dict[str, float] = field(default_factory=dict)


@dataclass
class Verdict:
    base: str
    accepts_judge_changes: bool = False
    commit: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)
    """Those that are compared with base, each with the reason."""
    findings: list[Finding] = field(default_factory=list)

    def add(self, *findings: Finding) -> None:
        for finding in findings:
            excused = self.accepts_judge_changes and finding.status == "failed" and finding.topic in OF_THE_JUDGE
            self.findings.append(replace(finding, status="accepted") if excused else finding)

    def having(self, *statuses: Status) -> list[Finding]:
        return [finding for status in statuses for finding in self.findings if finding.status == status]

    @property
    def exit_status(self) -> int:
        """A regression that was found stands, whatever else couldn't be judged."""
        if self.having("failed"):
            return REGRESSION
        return NO_VERDICT if self.having("not judged") else PASS
