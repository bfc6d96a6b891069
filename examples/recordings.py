"""From LeRobot recordings, or any others, to an audit and an agent.

python examples/recordings.py path/to/lerobot runs/robot
"""

from pathlib import Path

import tyro

import plannable


def main(source: tyro.conf.Positional[str], out: tyro.conf.Positional[Path], minutes: float = 5, action_block: int = 5):
    data = plannable.import_dataset(source, out / "data")
    print(data.origin["alignment"]["message"])
    model = plannable.train(data, out / "model", plannable.TrainConfig(minutes=minutes, action_block=action_block))

    audit = plannable.run_audit(model, data)
    plannable.write_audit(audit, out / "report.html")
    for finding in audit.findings:
        print(f"{finding.verdict:8}{finding.check}: {finding.summary}")

    first, last = ({name: values[step] for name, values in data[0].observations.items()} for step in (0, -1))
    agent = plannable.Agent(model)
    agent.reset(last)
    print("The first action towards the end of episode 0:", agent.act(first), agent.status)


if __name__ == "__main__":
    tyro.cli(main)
