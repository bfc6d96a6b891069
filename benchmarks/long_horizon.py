"""Planners side by side on distant goals: `python -m benchmarks.long_horizon --help`."""

from pathlib import Path

import numpy as np
import tyro

import plannable
from benchmarks.timing import hardware, header, row, seconds, show
from plannable.demo.running import SUITES, goal_episodes
from plannable.envs.pusht.env import PushT
from plannable.evaluation.suites import make_suite

LEWM = plannable.CEM(300, 30, 30, 5)
SEARCH = plannable.CEM(128, 4, 12, 5)
ROWS = {
    "default": {},
    "prior alone": {"planner": "prior"},
    **{
        f"CEM, {cost}": {"cost": cost, "planner": SEARCH}
        for cost in ("latent", "trm", "task", "hybrid", "hybrid_shuffled", "reach")
    },
    "LeWM's planner": {"cost": "latent", "planner": LEWM},
}


def decision_times(agent, goals=4):
    """Of the calls that replan, with one environment and 224 px frames."""
    suite = make_suite("pusht", "go25", goals=goals)
    times = []
    rng = np.random.default_rng(0)
    for states, goal in zip(suite.starts[:, None], suite.goals[:, None], strict=True):
        world, actions = PushT(), []
        agent.reset(world.observe(goal, 224, rng))
        for _ in range(50):
            frame = world.observe(states, 224, rng)
            times.append(seconds(lambda f=frame, a=actions: a.append(agent.act(f))))
            states = world.step(states, actions[-1], rng)
    return times[::5]


def pusht(model: Path, demos: Path, rows: tuple[str, ...] = tuple(ROWS), suites: tuple[str, ...] = SUITES):
    """The model of `plannable demo pusht --demos DEMOS`, on that demo's goals."""
    loaded = plannable.load(model)
    goals = {"data": demos, "episodes": goal_episodes(demos)}
    header("Planner", *suites, "Decision, median and p95")
    for name in rows:
        agent = plannable.Agent(loaded, **ROWS[name])
        times = np.quantile(decision_times(agent, 1 if name == "LeWM's planner" else 4), [0.5, 0.95])
        row(
            name,
            *(plannable.evaluate(agent, "pusht", suite, **goals).success for suite in suites),
            ", ".join(map(show, times)),
        )


def maze(seed: int = 0, folder: Path = Path("runs/maze")):
    """Collect, train, and evaluate `far`."""
    if not (folder / "data").exists():
        plannable.collect("maze", folder / "data", 2000, seed=seed)
    model = plannable.train(
        folder / "data", folder / "model", plannable.TrainConfig(steps=1000, seed=seed), resume=True
    )
    header("Planner", "far")
    for name, options in (
        ("default", {}),
        ("flat CEM, reach", {"planner": "cem"}),
        ("flat CEM, latent", {"planner": "cem", "cost": "latent"}),
    ):
        row(name, plannable.evaluate(model, "maze", "far", seed=seed, **options).success)


if __name__ == "__main__":
    print(hardware())
    tyro.extras.subcommand_cli_from_dict({"pusht": pusht, "maze": maze})
