"""From a LeWM checkpoint to a diagnosis, and to a planner with a fitted cost.

python examples/checkpoint.py quentinll/lewm-tworooms tworoom.h5 runs/lewm
"""

from pathlib import Path

import tyro
from tyro.conf import Positional

import plannable


def main(
    checkpoint: Positional[str],
    source: Positional[str],
    out: Positional[Path],
    env: str = "tworoom",
    minutes: float = 10,
):
    """`source` is the data that the checkpoint was trained on."""
    plannable.import_lewm(checkpoint, out / "model")
    data = plannable.import_dataset(source, out / "data")

    def diagnose(name):
        audit = plannable.run_audit(out / "model", data, env=env)
        plannable.write_audit(audit, out / f"{name}.html")
        for finding in filter(None, (audit.leading, audit["selection"])):
            print(f"{name}, {finding.check}: {finding.verdict}. {finding.summary} {finding.fix or ''}")

    diagnose("before")
    plannable.fit(out / "model", data, plannable.FitConfig(minutes=minutes))
    diagnose("after")
    first, last = data[0].observations["pixels"][[0, -1]]
    agent = plannable.Agent.load(out / "model")
    agent.reset(last)
    print(f"The agent now plans with '{agent.cost_name}':", agent.act(first))


if __name__ == "__main__":
    tyro.cli(main)
