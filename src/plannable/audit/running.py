"""Run every check, and put the finding to act on first."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from plannable.audit.case import Case, Finding
from plannable.audit.collapse import check_collapse
from plannable.audit.conditioning import check_conditioning
from plannable.audit.excitation import check_excitation
from plannable.audit.gauge import check_gauge, refused
from plannable.audit.identifiability import check_identifiability
from plannable.audit.nuisance import check_nuisance
from plannable.audit.offline import check_offline
from plannable.audit.prediction import check_prediction
from plannable.audit.rowspace import check_rowspace
from plannable.audit.selection import check_selection
from plannable.audit.straightness import check_straightness
from plannable.data.corpus import Data
from plannable.planning.guard import Chart
from plannable.runtime.errors import DistortedHandOff
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress, silent
from plannable.world.checkpoint import load
from plannable.world.world_model import WorldModel

CHECKS = [check_collapse, check_nuisance, check_prediction, check_straightness, check_conditioning, check_excitation]
CHECKS += [check_identifiability, check_rowspace, check_selection, check_offline, check_gauge]
DESCRIPTIVE = (check_straightness, check_identifiability, check_rowspace)  # which at worst warn


@dataclass(frozen=True)
class Audit:
    case: Case
    findings: list[Finding]  # the worst first, and among equals the cause before its effects
    path: Path | None = None  # of the model, if it was given by one

    def __getitem__(self, check: str) -> Finding:
        return {finding.check: finding for finding in self.findings}[check]

    @property
    def leading(self) -> Finding | None:
        return self.findings[0] if self.findings[0].verdict in ("fail", "warn") else None

    @property
    def failed(self) -> list[str]:
        return [finding.check for finding in self.findings if finding.verdict == "fail"]

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {"leading": self.leading and self.leading.check, "failed": self.failed, "findings": findings}


def run_audit(
    model: WorldModel | StrPath,
    data: Data,
    *,
    env: str | gym.Env | None = None,
    suite: str | None = None,
    cost: str | None = None,
    chart: Chart | None = None,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = silent,
) -> Audit:
    """`cost` is the one to judge, by default the model's own. `chart` is what stands between the model and it."""
    path = None if isinstance(model, WorldModel) else Path(model)
    model, findings = (model, {}) if isinstance(model, WorldModel) else _loaded(model, device)
    with torch.no_grad(), torch.random.fork_rng([]):
        case = Case.gather(model, data, env=env, suite=suite, cost=cost, chart=chart, seed=seed, progress=progress)
        for done, check in enumerate(CHECKS):
            progress("audit", 0.4 * done / len(CHECKS), check.__name__.removeprefix("check_"))
            finding = check(case)
            findings.setdefault(finding.check, replace(finding, can_fail=check not in DESCRIPTIVE))
    progress("audit", 1.0, "")
    return Audit(case, sorted(findings.values(), key=lambda finding: finding.rank), path)


def _loaded(path: StrPath, device: str) -> tuple[WorldModel, dict[str, Finding]]:
    """If the fitted parts are another encoder's, that is a finding, and the networks can still be audited."""
    try:
        return load(path, device), {}
    except DistortedHandOff as refusal:
        return load(path, device, fitted=False), {"gauge": refused(refusal)}
