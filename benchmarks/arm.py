"""From a few demonstrations to an arm that can be switched on: `python -m benchmarks.arm --help`.

`servo` and `ranking` need the `cube` extra, and MUJOCO_GL=egl with no display.
"""

from collections import Counter
from concurrent.futures import wait
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tyro
from scipy.stats import spearmanr

import plannable
from benchmarks.outside import ServoCube
from benchmarks.timing import hardware, header, row
from benchmarks.worlds import REPORTED_SEED, Request, later_states
from plannable.data.writing import store_episodes
from plannable.envs.collection import play
from plannable.evaluation import runner
from plannable.evaluation.suites import SimulatedRuns
from plannable.runtime.process import keep_freed_memory

PICTURE_FAULTS = {
    "noise": lambda x: np.random.default_rng(0).integers(256, size=x.shape, dtype=np.uint8),
    "flat frame": lambda x: np.full_like(x, 128),
    "swapped channels": lambda x: x[..., ::-1],
    "upside down": lambda x: x[:, ::-1, ::-1],
    "flipped rows": lambda x: x[:, ::-1],
}


def split(source: Path, folder: Path, every: int = 5):
    """Import a robot's log, and set every so many of its first 32 episodes aside as `unseen`. The rest are `data`."""
    episodes = plannable.import_dataset(source, folder / "all")
    for name, is_unseen in (("data", False), ("unseen", True)):
        chosen = (x for index, x in enumerate(episodes) if (index % every == 4 and index < 32) == is_unseen)
        store_episodes(chosen, folder / name, None, {}, episodes.schema, None, False)


def log(model: Path, data: Path, values: tuple[int, int] = (7, 14), starts: int = 200):
    """On a robot's log that the model never saw, over some `values` of the action: by default the G1's right arm."""
    result = plannable.evaluate_offline(model, data, goals=starts).to_json(slice(*values))
    print(f"{result['starts']} starts in {len(result['episodes'])} episodes. At its goal: {result['at_goal']}")
    header("", "Error", "Over holding still", "Fidelity", "Reversals", "At the limit")
    for name, x in result["rows"].items():
        ratio, fidelity = (runner.Estimate(x[key], *x[f"{key}_interval"]) for key in ("relative_error", "fidelity"))
        row(name, f"{x['error']:.4f}", ratio, fidelity, f"{x['reversals']:.1%}", f"{x['at_limit']:.2%}")


def faults(model: Path, data: Path, starts: int = 200, ahead: int = 45):
    """Spoil one modality of the observation or of the goal, and count how often the status says so."""
    dataset, rng, agent = plannable.open_dataset(data), np.random.default_rng(0), plannable.Agent.load(model)
    episodes = [x.observations for x in dataset if x.key() not in agent.model.record["train_keys"]]
    picks = [
        (x, rng.integers(len(next(iter(x.values()))) - ahead)) for x in rng.choice(np.array(episodes, object), starts)
    ]
    pair = [{name: np.array([x[name][t + gap] for x, t in picks]) for name in episodes[0]} for gap in (0, ahead)]

    def flagged(seen, goal):
        agent.reset(goal)
        agent.act(seen, last_action=agent.policy.limits.at_rest(pair[0], starts))
        return runner.rate(np.isin(agent.status, ("uncertain", "fault")))

    header("Fault", "In the observation", "In the goal")
    row("none", flagged(*pair), "")
    for name in pair[0]:
        is_picture = agent.model.config.kind(name) == "image"
        for fault, spoil in (PICTURE_FAULTS if is_picture else {"degrees": np.degrees}).items():
            seen, goal = (x | {name: spoil(x[name])} for x in pair)
            row(f"{name}: {fault}", flagged(seen, pair[1]), flagged(pair[0], goal))


def collect(out: Path, episodes: int = 150, seed: int = 0):
    """Log demonstrations of `servo_cube`."""
    world, rng = ServoCube(), np.random.default_rng(seed)
    logged = zip(*play(world, None, world.episode_steps, seed, (0, episodes)), strict=True)
    plannable.write_dataset((plannable.Episode(world.observe(x, 64, rng), a, x[:, :-1]) for x, a in logged), out)


def go50(goals, seed):
    """A goal's picture has a light and a camera of its own."""
    suite = later_states(ServoCube, Request(None, "go50", goals, seed, None))
    return replace(suite, goals=suite.env.dressed(suite.goals[:, :-1], np.random.default_rng(seed)))


def attempts(agent, model, suite):
    """Drive one arm at a time. Give the successes, the last statuses, and the largest change over the logged one."""
    logged, reached, statuses, largest = [x.max_change for x in model.schema.actions], [], [], 0.0
    for index in range(len(suite)):
        runs, alive = SimulatedRuns(suite[index : index + 1]), np.ones(1, bool)
        agent.reset(_single(runs.observe_goals(model)), *[_pose(runs)] * isinstance(agent, plannable.RobotAgent))
        sent, is_there = [_pose(runs)], False
        while not is_there and len(sent) <= runs.budgets[0]:
            sent.append(agent.act(_single(runs.observe(model, alive))))
            if job := getattr(agent, "_job", None):
                wait([job[2]])
            is_there = runs.step(sent[-1][None])[0][0]
        reached.append(is_there)
        statuses.append(agent.status)
        largest = max(largest, (np.abs(np.diff(sent, axis=0)) / logged).max())
    return np.array(reached), np.array(statuses), largest


def _single(observations):
    return {name: x[0] for name, x in observations.items()}


def _pose(runs):
    return runs.simulator.poses(runs.states)[0]


class SimulatedTime:
    """It passes only while an agent sleeps, so the simulator and the planner need not share the cores in real time."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def servo(model: Path, goals: int = 100, seed: int = REPORTED_SEED):
    """In closed loop. Each plan of `RobotAgent` is made one chunk before it runs."""
    suite = go50(goals, seed)
    header("Agent", "go50", "Largest change, over the logged one", "Last status of the failures")
    with plannable.Fleet(model) as fleet, patch("plannable.policy.robot.time", SimulatedTime()):
        for agent in (plannable.Agent(fleet.model), plannable.RobotAgent(fleet, rate=30)):
            reached, statuses, largest = attempts(agent, fleet.model, suite)
            failures = dict(Counter(statuses[~reached].tolist()))
            row(type(agent).__name__, runner.rate(reached), f"{largest:.6f}", failures)


def last_statuses(agent, suite):
    """Drive all arms at once. Give the successes and the last statuses."""
    statuses = np.full(len(suite), "idle", "U10")

    def watching(runs):
        act = runner.observing(agent)(runs)

        def watched(live):
            actions = act(live)
            statuses[live] = agent.status
            return actions

        return watched

    return runner.run(suite, watching).success, statuses


LESSER = ((150, 50), (150, 150), (150, 400), (50, 150), (50, 400), (15, 150), (15, 400))  # episodes and steps
UNUSED = ("heads.trm=null", "heads.task=null", "heads.image_decoder=null")


def lesser(data: Path, folder: Path):
    """Train models on less of the data and for less time, for `ranking`."""
    for episodes, steps in LESSER:
        if not (some := folder / f"data-{episodes}").exists():
            plannable.write_dataset(islice(plannable.open_dataset(data), episodes), some, quiet=True)
        config = plannable.TrainConfig(steps=steps, settings=UNUSED)
        plannable.train(some, folder / f"model-{episodes}-{steps}", config, resume=True)


def ranking(models: tuple[Path, ...], data: Path, goals: int = 60, starts: int = 100, seed: int = REPORTED_SEED):
    """Set each model's offline score, on `data` that none of them saw, against its success in closed loop."""
    suite, scores, rates, failures = go50(goals, seed), [], [], []
    header("Model", "Verdict", "Score", "go50", "Failures that end in “ok”")
    for path in models:
        agent = plannable.Agent.load(path, device="cpu")
        offline = plannable.evaluate_offline(agent.model, data, goals=starts, controls=False).summary
        reached, statuses = last_statuses(agent, suite)
        scores.append(offline["score"]), rates.append(reached.mean()), failures.extend(statuses[~reached])
        unflagged = f"{(statuses[~reached] == 'ok').sum()} of {(~reached).sum()}"
        row(path.name, offline["verdict"], f"{scores[-1]:.3f}", runner.rate(reached), unflagged)
    print(f"Spearman: {spearmanr(scores, rates).statistic:.2f}")
    print(
        f"Failures that end in another status: {runner.rate(np.array(failures) != 'ok')}, {Counter(map(str, failures))}"
    )


if __name__ == "__main__":
    keep_freed_memory()
    print(hardware())
    tyro.extras.subcommand_cli_from_dict({x.__name__: x for x in (split, log, faults, collect, servo, lesser, ranking)})
