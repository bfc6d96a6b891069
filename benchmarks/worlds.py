"""One recipe in messy worlds and on manipulation, from images alone: `python -m benchmarks.worlds --help`.

It needs the `cube` extra, and MUJOCO_GL=egl with no display. `peer_tworoom` needs stable-worldmodel to make its data.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import tyro

import plannable
from benchmarks import outside
from benchmarks.timing import hardware, header, row, seconds, show
from plannable.data.importing import logged_motion
from plannable.demo import running
from plannable.envs.collection import play
from plannable.envs.cube import Cube
from plannable.envs.pusht.env import Demonstrations, PushT
from plannable.evaluation import runner
from plannable.evaluation.replays import replays_for
from plannable.evaluation.suites import Suite, goal_offset, make_suite
from plannable.runtime.process import keep_freed_memory
from plannable.runtime.progress import silent

TUNING_SEED, REPORTED_SEED = 1, 2
TUNING_DEMONSTRATIONS = range(120, 136)
FROM_ABOVE = {"width": 64, "height": 64, "default_camera_config": {"distance": 0.6, "elevation": -90}}
ROWS = {"default": {}, "prior alone": {"planner": "prior"}, "CEM, latent": {"planner": "cem", "cost": "latent"}}


@dataclass(frozen=True)
class Request:
    model: plannable.WorldModel
    suite: str
    goals: int
    seed: int
    demos: Path | None


@dataclass(frozen=True)
class World:
    collect: Callable[[Path, Path | None], object]  # into a folder, given the demonstrations
    make_suite: Callable[[Request], Suite]
    suites: tuple[str, ...]
    training: plannable.TrainConfig


def minutes(count):
    return plannable.TrainConfig(minutes=count)


def messy_room(count, *nuisances):
    """A goal's picture has nuisances of its own, as a photo from another day has."""

    def collect(out, demos):
        room, rng = outside.MessyRoom(*nuisances), np.random.default_rng(0)
        logged = zip(*play(room, None, 100, 0, (0, 600)), strict=True)
        plannable.write_dataset(
            (plannable.Episode({"pixels": room.observe(x, 0, rng)}, a, x[:, :2]) for x, a in logged), out
        )

    def suite(request):
        room, rng = outside.MessyRoom(*nuisances), np.random.default_rng(request.seed)
        clean = clean_room(request)
        return replace(clean, env=room, starts=room.dressed(clean.starts, rng), goals=room.dressed(clean.goals, rng))

    return World(collect, suite, ("detour",), minutes(count))


def clean_room(request):
    return make_suite("tworoom", request.suite, request.seed, request.goals)


def later_states(kind, request):
    """Each start is one of the first 100 states of a fresh episode, in motion. None has reached its goal."""
    simulator, offset, count = kind(), goal_offset(request.suite), request.goals
    rng, pairs = np.random.default_rng(request.seed), []
    while len(pairs) < count:
        paths = play(simulator, None, 100 + offset, int(rng.integers(2**31, 2**32)), (0, 32))[0]
        ends = paths[np.arange(32)[:, None], rng.integers(100, size=(32, 1)) + np.array([0, offset])]
        pairs += list(ends[~simulator.reached(ends[:, 0], ends[:, 1])])
    starts, goals = np.stack(pairs[:count], 1)
    return Suite(simulator, request.suite, request.seed, starts, goals, np.full(count, 2 * offset))


def by_joints(request):
    replays = replays_for(request.model, "Reacher-v5", request.suite, request.goals, request.seed, silent)
    return replace(replays, judge=outside.JointsJudge(**vars(replays.judge)))


def collect_pusht(out, demos):
    logged = logged_motion(demos)
    replays = Demonstrations.of(logged[: int(running.REPLAYED * len(logged))])
    plannable.collect(PushT(replays), out, running.LAPTOP.episodes)


def human_goals(request):
    episodes = TUNING_DEMONSTRATIONS if request.seed == TUNING_SEED else running.goal_episodes(request.demos)
    return make_suite("pusht", request.suite, request.seed, request.goals, logged_motion(request.demos, episodes))


WORLDS = {
    "rooms_light": messy_room(3, outside.light),
    "rooms_patches_light_camera": messy_room(5, outside.patches, outside.light, outside.camera),
    "rooms_texture": messy_room(3, outside.texture),
    "rooms_zoom": messy_room(3, outside.zoom),
    "peer_tworoom": World(
        lambda out, _: plannable.write_dataset(outside.peer_episodes(1000), out), clean_room, ("detour",), minutes(3)
    ),
    "reacher": World(
        lambda out, _: plannable.collect(outside.Reacher(), out, 500),
        partial(later_states, outside.Reacher),
        ("go25",),
        minutes(3),
    ),
    "cube": World(
        lambda out, _: plannable.collect("cube", out, 1000), partial(later_states, Cube), ("go25", "go50"), minutes(20)
    ),
    "reacher_v5": World(
        lambda out, _: plannable.collect("Reacher-v5", out, 500, options=FROM_ABOVE), by_joints, ("go25",), minutes(5)
    ),
    "pusht": World(collect_pusht, human_goals, running.SUITES, running.LAPTOP.training()),
}


def decision_times(agent, suite, attempts=6):
    """Time the calls that decide, encoding included, with one environment.

    Its own attempts are recorded and then repeated, since a simulator's threads would compete with it.
    """
    recorded, times = [], []

    def recording(runs):
        recorded.append(seen := [runs.observe_goals(agent.model)])
        agent.reset(seen[0])

        def act(live):
            seen.append(runs.observe(agent.model, live))
            return agent.act(seen[-1])

        return act

    for index in range(attempts):
        runner.run(suite[index : index + 1], recording)
    time.sleep(0.5)
    for goal, *observations in recorded:
        agent.reset(goal)
        times += [seconds(partial(agent.act, x)) for x in observations][:: agent.model.action_block]
    return times


def main(
    worlds: tuple[str, ...] = tuple(WORLDS),
    folder: Path = Path("runs/worlds"),
    demos: Path | None = None,
    goals: int = 200,
    seed: int = REPORTED_SEED,
    planners: tuple[str, ...] = (),
    variant: str = "model",
    settings: tuple[str, ...] = (),
    training_minutes: float | None = None,
    baselines: bool = True,
    timing: bool = True,
):
    """Collect and train whatever the folder lacks, and evaluate.

    Args:
        worlds: pusht is left out unless there are demos.
        folder: It keeps each world's data and models.
        demos: The PushT demonstrations of Diffusion Policy.
        goals: For each suite.
        seed: Of the goals. Those of seed 1 were tuned on.
        planners: Named planners to add, each with the default cost.
        variant: The name of the model. Give an ablation one of its own.
        settings: Changes to the recipe, for an ablation.
        training_minutes: In place of each world's own.
        baselines: Whether to add the prior alone, CEM on latent distance and random actions.
        timing: Whether to time the default's decisions, which needs an idle machine.
    """
    rows = (ROWS if baselines else {"default": {}}) | {name: {"planner": name} for name in planners}
    header("World", "Suite", *rows, *["random"] * baselines, *["Decision, median and p95"] * timing)
    for name in (name for name in worlds if demos or name != "pusht"):
        world, data, trained = WORLDS[name], folder / name / "data", folder / name / variant
        if not data.exists():
            world.collect(data, demos)
        if not trained.exists():
            config = replace(world.training, minutes=training_minutes or world.training.minutes, settings=settings)
            plannable.train(data, trained, config, resume=True)
        model = plannable.load(trained)
        for suite_name in world.suites:
            suite = world.make_suite(Request(model, suite_name, goals, seed, demos))
            agents = [plannable.Agent(model, **options) for options in rows.values()]
            controllers = [*map(runner.observing, agents), *[runner.random_actions] * baselines]
            cells = [runner.rate(runner.run(suite, controller).success) for controller in controllers]
            if timing:
                cells.append(", ".join(map(show, np.quantile(decision_times(agents[0], suite), [0.5, 0.95]))))
            row(name, suite_name, *cells)


if __name__ == "__main__":
    keep_freed_memory()
    print(hardware())
    tyro.cli(main)
