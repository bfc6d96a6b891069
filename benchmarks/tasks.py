"""Goals that are no whole observation, from pixels: `python -m benchmarks.tasks --help`.

`examples`, `ogbench`, `joint` and `commands` need the `cube` extra, and MUJOCO_GL=egl with no display. They take the
models of `benchmarks.worlds`. Sentences need the `pretrained` extra.
"""

import itertools
import time
import warnings
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import tyro

import plannable
from benchmarks import wordings
from benchmarks.outside import Reacher
from benchmarks.timing import hardware, header, row
from benchmarks.worlds import REPORTED_SEED
from plannable.envs.cube import CUBE, Cube
from plannable.envs.tworoom import TwoRoom
from plannable.evaluation import runner
from plannable.evaluation.suites import SimulatedRuns, Suite, make_suite
from plannable.runtime.process import keep_freed_memory

CUBE_STEPS, ROOM_STEPS = 200, 100
FAR = 0.2  # m, from the gripper to the cube


def given(agent, suite, goal, judge=None):
    """Run a suite in which the agent gets `goal` in place of the goals' pictures."""

    clock = itertools.count()

    class Runs(SimulatedRuns):
        def observe_goals(self, model):
            return goal

        def observe(self, model, rows):
            """It decides on one frame of a chunk, and drawing is slow."""
            if next(clock) % model.action_block == 0:
                self.frames = np.zeros((len(rows), *(seen := super().observe(model, rows)).shape[1:]), seen.dtype)
                self.frames[rows] = seen
            return self.frames[rows]

        def has_reached(self):
            return judge(self.states) if judge else super().has_reached()

    class Given(Suite):
        def batches(self):
            yield Runs(self)

    return runner.run(Given(**vars(suite)), runner.observing(agent))


def gripper(world, state):
    world._set(world.data, state)
    return world.env.compute_ob_info()["proprio/effector_pos"]


def cube_scenes(world, count, pictures, rng):
    """Give starts, and for each some states with the cube at one other place and the arm anywhere."""
    starts, goals = world.sample_states(count, rng), world.sample_states(count, rng)
    while (solved := world.distance(starts, goals) < 0.08).any():
        goals[solved] = world.sample_states(solved.sum(), rng)
    arms = world.sample_states(256, rng)
    hands = np.array([gripper(world, state) for state in arms])
    scenes = []
    for goal in goals:
        apart = np.linalg.norm(hands - goal[CUBE], axis=1)
        scenes.append(arms[rng.choice(np.flatnonzero(apart > (FAR if pictures == 1 else 0.06)), pictures)])
        scenes[-1][:, 14:21] = goal[14:21]
    return starts, np.array(scenes)


def examples(model: Path, goals: int = 100, seed: int = REPORTED_SEED, counts: tuple[int, ...] = (8, 1)):
    """Bring the cube within 4 cm of where some pictures show it. In a single one, the arm is far from it."""
    world, agent = Cube(), plannable.Agent.load(model)
    header("Pictures", "Success")
    for count in counts:
        starts, scenes = cube_scenes(world, goals, count, rng := np.random.default_rng(seed))
        pictures = np.array([world.observe(states, 64, rng) for states in scenes])
        suite = Suite(world, "examples", seed, starts, scenes[:, 0], np.full(goals, CUBE_STEPS))
        goal = plannable.Examples(pictures) if count > 1 else pictures[:, 0]
        row(count, runner.rate(given(agent, suite, goal).success))


def ogbench(model: Path, episodes: int = 20, seed: int = REPORTED_SEED):
    """OGBench's five tasks, with its own starts, goal states, time limit and test of success."""
    world, agent, rng, found = Cube(), plannable.Agent.load(model), np.random.default_rng(seed), []
    with warnings.catch_warnings(action="ignore"):
        env = gym.make("cube-single-v0")
    own = env.unwrapped
    own.compute_observation = lambda: np.concatenate([own.data.qpos, own.data.qvel], dtype="f4")
    header("Task", "Success")
    for task in range(1, 6):
        for _ in range(episodes):
            state, info = env.unwrapped.reset(seed=int(rng.integers(2**31)), options={"task_id": task})
            agent.reset(world.observe(info["goal"][None], 64, rng)[0])
            for step in range(env.spec.max_episode_steps):
                if step % agent.model.action_block == 0:  # It decides on no other frame, and drawing is slow.
                    frame = world.observe(state[None], 64, rng)[0]
                state, _, has_ended, _, info = own.step(agent.act(frame))
                if has_ended:
                    break
            found.append(info["success"])
        row(own.task_infos[task - 1]["task_name"], runner.rate(np.array(found[-episodes:])))
    row("all", runner.rate(np.array(found)))


def joint(model: Path, goals: int = 100, seed: int = REPORTED_SEED, steps: int = 100):
    """One joint of `reacher` is named, and has to come within 0.05 rad. The model observes pictures alone."""
    world, agent, rng = Reacher(), plannable.Agent.load(model), np.random.default_rng(seed)
    header("Given", "Success", "Median steps")
    for index, name in enumerate(world.state_names[:2]):
        starts, wanted = world.sample_states(4 * goals, rng), world.sample_states(4 * goals, rng)
        apart = np.abs(wanted - starts)[:, index]
        starts, wanted = (x[(apart > 0.2) & (apart < 2.5)][:goals] for x in (starts, wanted))
        suite = Suite(world, name, seed, starts, wanted, np.full(goals, steps))
        outcome = given(agent, suite, {name: wanted[:, index]}, lambda x, i=index, y=wanted: np.abs(x - y)[:, i] < 0.05)
        row(name, runner.rate(outcome.success), np.median(outcome.steps))


def worded(data, out, place_of, known, rng):
    """Tell the model of tasks: each episode is cut where it was last at a named place, and gets one of its wordings."""

    def episodes():
        for episode in plannable.open_dataset(data):
            for end, name in [(t, x) for t, x in enumerate(place_of(episode.state)) if x and t >= 10][-1:]:
                frames = {key: x[: end + 1] for key, x in episode.observations.items()}
                yield plannable.Episode(frames, episode.actions[:end], task=str(rng.choice(known[name])))

    plannable.write_dataset(episodes(), out, quiet=True)


def with_sentences(model, data):
    """Fit what sentences need, and leave the rest of the model as it is."""
    from plannable.data.corpus import Corpus
    from plannable.heads.base import fit_heads
    from plannable.model.table import LatentTable

    tables = [LatentTable.encode(model, part) for part in Corpus.open(data).split(0.1, 1)]
    return model.fork(fit_heads(model, *tables, 1, ["endings"], heads=model.heads))


def obeyed(agent, world, place_of, said, steps, count, seed):
    """Give the share of the sentences whose place is reached. One that is refused counts as a failure."""
    rng, pairs = np.random.default_rng(seed), [(name, text) for name, texts in said.items() for text in texts]
    names, texts = np.array([pairs[i] for i in np.resize(rng.permutation(len(pairs)), count)]).T
    starts = world.sample_states(count, rng)
    while (solved := place_of(starts) == names).any():
        starts[solved] = world.sample_states(solved.sum(), rng)
    is_known = np.array([not is_refused(agent, text) for text in texts])
    suite = Suite(world, "sentences", seed, starts[is_known], starts[is_known], np.full(is_known.sum(), steps))
    ends = given(agent, suite, texts[is_known], lambda states: np.zeros(len(states), bool)).paths[:, -1]
    is_known[is_known] = place_of(ends) == names[is_known]
    return runner.rate(is_known)


def is_refused(agent, text):
    try:
        agent.reset(text)
    except plannable.PlannableError:
        return True
    return False


def report_sentences(model, data, folder, world, place_of, table, steps, goals, seed):
    known, tuning, reported = ({name: texts[part] for name, texts in table.items()} for part in range(3))
    loaded = plannable.load(model)
    if not folder.exists():
        worded(data, folder, lambda states: place_of(states, True), known, np.random.default_rng(0))
    agent = plannable.Agent(with_sentences(loaded, folder))
    new, unrelated = (reported, wordings.UNRELATED[1]) if seed == REPORTED_SEED else (tuning, wordings.UNRELATED[0])
    header("Trained wordings", "New wordings", "Unrelated sentences that are refused")
    rates = [obeyed(agent, world, place_of, said, steps, goals, seed) for said in (known, new)]
    row(*rates, runner.rate(np.array([is_refused(agent, text) for text in unrelated])))


def room_place(states, strictly=False):
    names, spots = list(wordings.SPOTS), np.array(list(wordings.SPOTS.values()))
    apart = np.linalg.norm(states[:, None, :2] - spots, axis=-1)
    return np.where(apart.min(1) < (12 if strictly else 16), np.array(names)[apart.argmin(1)], "")


def places(model: Path, data: Path, folder: Path, goals: int = 180, seed: int = REPORTED_SEED):
    """Nine named places of TwoRoom. The agent has to end its 100 steps within 16 px. `folder` gets the worded data."""
    report_sentences(model, data, folder, TwoRoom(), room_place, wordings.ROOM, ROOM_STEPS, goals, seed)


def cube_place(states, strictly=False):
    """The table's four quarters, with a gap between them. In the data, the cube has been put down there."""
    x, y, z = (states[:, CUBE] - (0.425, 0, 0)).T
    gap = (0.04, 0.1) if strictly else (0.02, 0.06)
    names = np.array([["far left", "far right"], ["near left", "near right"]])[(x > 0).astype(int), (y > 0).astype(int)]
    return np.where((np.abs(x) > gap[0]) & (np.abs(y) > gap[1]) & (z < (0.021 if strictly else 0.04)), names, "")


def commands(model: Path, data: Path, folder: Path, goals: int = 100, seed: int = REPORTED_SEED):
    """Four commands for Cube. After 200 steps, the cube has to lie in that quarter of the table."""
    report_sentences(model, data, folder, Cube(), cube_place, wordings.CUBE, CUBE_STEPS, goals, seed)


LOGS = {"Pendulum-v1": (300, 100), "MountainCar-v0": (60, 1000)}  # episodes, and their most steps


def logged(env: str, folder: Path, minutes: float = 3, episodes: int = 100, seed: int = REPORTED_SEED):
    """Maximise an environment's own reward, from random actions alone."""
    if not (folder / "data").exists():
        plannable.collect(env, folder / "data", LOGS[env][0], steps=LOGS[env][1])
    data = plannable.open_dataset(folder / "data")
    print(f"{data.lengths.sum():,} frames. {sum(data.terminated)} of {len(data)} episodes terminate.")
    model = plannable.train(data, folder / "model", plannable.TrainConfig(minutes=minutes), resume=True)
    result = plannable.evaluate(model, env, task=plannable.Reward(), goals=episodes, seed=seed).to_json()
    header("", "Return", "Terminated")
    for name, x in {"agent": result, **result["baselines"]}.items():
        row(name, "{value:.0f} ({low:.0f} to {high:.0f})".format(**x["return"]), runner.Estimate(**x["terminated"]))


def red_dot(picture):
    weights = (picture[..., 0].astype(float) - picture[..., 1]).clip(0) + 1e-9
    return (
        np.array([np.average(axis + 0.5, weights=weights) for axis in np.indices(weights.shape)[::-1]])
        * 224
        / len(picture)
    )


REWARDS = {
    "minus the distance, from the state": lambda goal: lambda state: -np.linalg.norm(state - goal),
    "1 within 12 px, from the state": lambda goal: lambda state: np.linalg.norm(state - goal) < 12,
    "minus the distance, from the picture": lambda goal: lambda picture: -np.linalg.norm(red_dot(picture) - goal),
}


def function(model: Path, functions: int = 4, starts: int = 25, seed: int = REPORTED_SEED):
    """New rewards for one TwoRoom model. Each start lies behind the wall from the place that pays most."""
    agent, pool = plannable.Agent.load(model), make_suite("tworoom", "detour", seed, 4000)
    header("Reward", "Success", "Longest time until it is ready")
    for name, make in REWARDS.items():
        found, times = [], []
        for goal in pool.goals[:functions]:
            nearest = np.linalg.norm(pool.goals - goal, axis=1).argsort()[:starts]
            suite = replace(pool[:starts], starts=pool.starts[nearest], goals=np.tile(goal, (starts, 1)))
            began, task = time.perf_counter(), plannable.Reward(make(goal))
            embedding = agent.policy.ground(task)
            times.append(time.perf_counter() - began)
            with patch.object(agent.policy, "ground", return_value=embedding):
                found += list(given(agent, suite, task).success)
        row(name, runner.rate(np.array(found)), f"{max(times):.1f} s")


if __name__ == "__main__":
    keep_freed_memory()
    print(hardware())
    parts = (examples, ogbench, joint, places, commands, logged, function)
    tyro.extras.subcommand_cli_from_dict({x.__name__: x for x in parts})
