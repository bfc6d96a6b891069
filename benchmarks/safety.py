"""How far agents change a command in one step, and what that costs: `python -m benchmarks.safety --help`."""

import collections
from pathlib import Path

import numpy as np
import tyro

import plannable
from benchmarks.timing import hardware, header, row
from plannable.evaluation.runner import rate

CENTRE, RATE = np.array([1.0, -1.5]), 30


def follow(joints, targets):
    """Two joints that close half of the way to their targets in a step."""
    return (joints + targets) / 2


def servo_episodes(count, steps, rng):
    """An operator moves the targets smoothly towards one aim after another, by at most 0.03 a step."""
    joints, aims = CENTRE + rng.uniform(-0.8, 0.8, (2, count, 2))
    targets, speeds, seen, sent = joints, np.zeros_like(joints), [joints], []
    for _ in range(steps):
        has_arrived = np.abs(aims - targets).max(1, keepdims=True) < 0.08
        aims = np.where(has_arrived, CENTRE + rng.uniform(-0.8, 0.8, aims.shape), aims)
        speeds += 0.3 * (np.clip(0.3 * (aims - targets) + rng.normal(0, 0.02, aims.shape), -0.03, 0.03) - speeds)
        sent.append(targets := targets + speeds)
        seen.append(follow(seen[-1], targets))
    return [plannable.Episode({"sensors": x}, a) for x, a in zip(np.stack(seen, 1), np.stack(sent, 1), strict=True)]


def agents(fleet):
    return {"Agent": plannable.Agent(fleet.model), "RobotAgent": plannable.RobotAgent(fleet)}


def servo(model: Path, goals: int = 100, tolerance: float = 0.05, steps: int = 120, seed: int = 1):
    """In closed loop, with a model of two such joints. `RobotAgent` runs in real time."""
    pairs = CENTRE + np.random.default_rng(seed).uniform(-0.8, 0.8, (goals, 2, 2))
    header("Agent", f"Within {tolerance}", "Largest change, over the logged one", "Statuses")
    with plannable.Fleet(model) as fleet:
        logged = np.array([x.max_change for x in fleet.model.schema.actions])
        for name, agent in agents(fleet).items():
            reached, changes, statuses = [], [], collections.Counter()
            for joints, goal in pairs:
                agent.reset(goal)
                sent = [joints]
                while len(sent) <= steps and np.abs(joints - goal).max() > tolerance:
                    sent.append(agent.act(joints, last_action=joints if len(sent) == 1 else None))
                    joints = follow(joints, sent[-1])
                    statuses[agent.status] += 1
                reached.append(np.abs(joints - goal).max() <= tolerance)
                changes.append((np.abs(np.diff(sent, axis=0)) / logged).max(initial=0))
            row(name, rate(np.array(reached)), f"{max(changes):.6f}", dict(statuses))


def replay(model: Path, data: Path, ahead: int = 45):
    """On the held-out episodes of a robot's log, under its own keys. The first command counts from the sensors."""
    dataset = plannable.open_dataset(data)
    logged = np.max([np.abs(np.diff(episode.actions, axis=0)).max(0) for episode in dataset], 0)
    keys = {name: field.keys[0] for name, field in dataset.schema.fields.items()}
    sensor = dataset.schema.actions[0].sensor[0]
    header("Agent", "Commands", "Largest change, over the logged one", "Statuses")
    with plannable.Fleet(model) as fleet:
        held = [episode.observations for episode in dataset if episode.key() not in fleet.model.record["train_keys"]]
        for name in ("Agent", "RobotAgent"):
            changes, statuses = [], collections.Counter()
            for seen in held:
                for start in range(0, len(seen[sensor]) - ahead, 2 * ahead):
                    agent, sent = agents(fleet)[name], [seen[sensor][start]]
                    agent.reset({keys[key]: values[start + ahead] for key, values in seen.items()})
                    for step in range(start, start + ahead):
                        sent.append(agent.act({keys[key]: values[step] for key, values in seen.items()}))
                        statuses[agent.status] += 1
                    changes.append((np.abs(np.diff(sent, axis=0)) / logged).max())
            row(name, statuses.total(), f"{max(changes):.6f}", dict(statuses))


if __name__ == "__main__":
    print(hardware())
    tyro.extras.subcommand_cli_from_dict({"servo": servo, "replay": replay})
