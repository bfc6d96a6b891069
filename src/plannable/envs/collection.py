"""Find an environment by its name, and collect episodes from it."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import gymnasium
import gymnasium as gym
import numpy as np

from plannable.data.episode import Episode
from plannable.data.images import MAX_STORED_SIZE
from plannable.data.schema import ActionDimension, Schema
from plannable.data.store import Dataset
from plannable.data.writing import store_episodes
from plannable.envs.cliff import Cliff
from plannable.envs.cube import Cube
from plannable.envs.dose import Dose
from plannable.envs.gymnasium_env import GymnasiumEnv, Observe, Policy
from plannable.envs.maze import Maze
from plannable.envs.pusht.env import PushT
from plannable.envs.simulator import Behaviour, Simulator, SimulatorEnv
from plannable.envs.tworoom import TwoRoom
from plannable.runtime.errors import require, require_positive
from plannable.runtime.files import StrPath
from plannable.runtime.process import mapped, worker_count
from plannable.runtime.progress import Progress, silent

SIMULATORS: dict[str, type[Simulator]] = {x.__name__.lower(): x for x in (TwoRoom, Maze, PushT, Dose, Cliff, Cube)}


def short_name(env: str) -> str:
    return env.lower().removeprefix("plannable/").removesuffix("-v0")


def is_built_in(env: str) -> bool:
    """Another package may well register a `PushT-v0` of its own."""
    return (short_name(env) in SIMULATORS and env not in gymnasium.registry) or env.startswith("plannable/")


def make_simulator(env: str | Simulator) -> Simulator:
    if isinstance(env, Simulator):
        return env
    require(short_name(env) in SIMULATORS, f"'{env}' is not built in. Choose from {', '.join(SIMULATORS)}.")
    return SIMULATORS[short_name(env)]()


BATCH = 256
MAX_STEPS = 100_000
GYMNASIUM_STEPS, GYMNASIUM_SIZE = 100, 64

Script = Callable[[int, np.random.Generator], Behaviour]
"""Makes the logging policy of a batch of episodes of a built-in simulator."""


def collect(
    env: str | Simulator | gym.Env,
    out: StrPath,
    episodes: int,
    *,
    steps: int | None = None,
    image_size: int | None = None,
    policy: Policy | None = None,
    script: Script | None = None,
    observe: Observe | None = None,
    options: Mapping[str, Any] | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Collect a dataset. With no `policy`, a built-in environment follows its script, and any other acts at random.

    `observe` and `options`, which go to `gymnasium.make`, are for environments that are not built in.
    """
    require_positive(episodes=episodes, steps=steps, image_size=image_size)
    require(seed >= 0, f"--seed must not be negative, but is {seed}.")
    require(
        (image_size or 0) <= MAX_STORED_SIZE,
        f"--image-size is {image_size}, but frames are stored at up to {MAX_STORED_SIZE} px.",
    )
    require((steps or 0) <= MAX_STEPS, f"--steps is {steps}, but the limit is {MAX_STEPS:,}. Collect more episodes.")
    origin: dict[str, Any] = {"seed": seed}
    if isinstance(env, Simulator) or (isinstance(env, str) and is_built_in(env)):
        require(not (observe or options), "--observe and --options are for environments that are not built in.")
        simulator = make_simulator(env)
        steps = steps or simulator.episode_steps
        size = image_size or simulator.training_size
        space, origin["env"] = simulator.action_space, type(simulator).__name__
        named = Schema(actions=(ActionDimension(kind="relative"),) * len(space.low), state_names=simulator.state_names)
        if policy is None:
            stream = _scripted(simulator, script, episodes, steps, size, seed)
        else:
            single = GymnasiumEnv(SimulatorEnv(simulator, size, None), None, size, {})
            stream = (_renamed(single.episode(steps, s, policy), simulator.modality) for s in _seeds(seed, episodes))
    else:
        make = partial(GymnasiumEnv, env, observe, image_size or GYMNASIUM_SIZE, options or {})
        example = make()
        space, named = example.action_space, Schema(unused=tuple(example.unused))
        origin = origin | {"env": example.name, "options": dict(options or {})}
        origin |= {} if policy else {"action_scale": example.action_scale}
        own = cache(make)  # each process makes one, with a renderer of its own
        forks = isinstance(env, str) and policy is None
        stream = mapped(lambda s: own().episode(steps or GYMNASIUM_STEPS, s, policy), _seeds(seed, episodes), forks)

    def reported() -> Iterator[Episode]:
        for done, episode in enumerate(stream, 1):
            yield episode
            progress("collect", done / episodes, f"{done} episodes")

    return store_episodes(reported(), out, space, origin, named, None, overwrite)


def play(
    simulator: Simulator, script: Script | None, steps: int, seed: int, batch: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Play the states and actions of a batch of episodes. Each batch has its own seed, so workers change nothing."""
    rng, count = np.random.default_rng([seed, batch[0]]), batch[1]
    if script:
        first, behaviour = simulator.sample_states(count, rng), script(count, rng)
    else:
        first, behaviour = simulator.begin(count, rng)
    states, actions = [first], []
    for _ in range(steps):
        actions.append(behaviour(states[-1]))
        states.append(simulator.step(states[-1], actions[-1], rng))
    return np.stack(states, 1), np.stack(actions, 1)


def _scripted(
    simulator: Simulator, script: Script | None, episodes: int, steps: int, size: int, seed: int
) -> Iterator[Episode]:
    def observed(index: int, path: np.ndarray, taken: np.ndarray) -> Episode:
        rng = np.random.default_rng([seed, index, 1])
        return Episode({simulator.modality: simulator.observe(path, size, rng)}, taken, path)

    batches = [(first, min(BATCH, episodes - first)) for first in range(0, episodes, BATCH)]
    played = mapped(partial(play, simulator, script, steps, seed), batches, simulator.slow and script is None)
    with ThreadPoolExecutor(min(worker_count(), len(batches), 8)) as drawers:
        for (first, count), (paths, actions) in zip(batches, played, strict=True):
            yield from drawers.map(observed, range(first, first + count), paths, actions)


def _seeds(seed: int, count: int) -> list[int]:
    """Below 2³¹, whereas suites take theirs from above."""
    return np.random.default_rng(seed).integers(2**31, size=count).tolist()


def _renamed(episode: Episode, modality: str) -> Episode:
    return Episode({modality: next(iter(episode.observations.values()))}, episode.actions, episode.state)
