"""What a check returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Verdict = Literal["fail", "warn", "pass", "skipped"]
Evidence = Literal["measured", "conditional", "undecidable"]

VERDICTS = ("fail", "warn", "pass", "skipped")
CAUSES = (  # a fault makes those after it look bad too, so the first is the one to mend
    "collapsed encoder",
    "twisted hand-off",
    "shifted actions",
    "unexcited actions",
    "ignored actions",
    "ill-conditioned rollout",
    "changed predictor",
    "poor prediction",
    "misranking cost",
)


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    summary: str
    figures: Mapping[str, Any] = field(default_factory=dict)  # the first is the headline
    cause: str | None = None
    fix: str | None = None
    evidence: Evidence = "measured"
    assumes: str | None = None  # what a conditional finding rests on
    plots: Mapping[str, Any] = field(default_factory=dict, repr=False)  # arrays for the report

    @property
    def rank(self) -> tuple[int, int]:
        return VERDICTS.index(self.verdict), CAUSES.index(self.cause) if self.cause in CAUSES else len(CAUSES)

    def to_json(self) -> dict[str, Any]:
        content = {name: value for name, value in vars(self).items() if name != "plots"}
        return _plain({**content, "figure": next(iter(self.figures.values()), None)})


def skipped(check: str, why: str, fix: str | None = None) -> Finding:
    return Finding(check, "skipped", why, fix=fix, evidence="undecidable")


def _plain(value: Any) -> Any:
    """As JSON can hold it, which has no NaN or infinity."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value
