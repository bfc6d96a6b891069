"""Log episodes from a simulator, many at a time."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

from plannable.data.episode import Episode
from plannable.data.store import Dataset, write_dataset
from plannable.envs.registry import make_simulator
from plannable.envs.simulator import Behaviour, Simulator
from plannable.runtime.errors import require, require_positive
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress, silent

BATCH = 256
MAX_IMAGE_SIZE = 224
MAX_STEPS = 100_000

Policy = Callable[[int, np.random.Generator], Behaviour]


def collect(
    env: str | Simulator,
    out: StrPath,
    episodes: int,
    *,
    steps: int | None = None,
    image_size: int | None = None,
    policy: Policy | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Collect a dataset. `policy(count, rng)` makes the logging policy of each batch of episodes."""
    require_positive(episodes=episodes, steps=steps, image_size=image_size)
    require(seed >= 0, f"--seed must not be negative, but is {seed}.")
    simulator = make_simulator(env)
    length, size = steps or simulator.episode_steps, image_size or simulator.training_size
    require(size <= MAX_IMAGE_SIZE, f"--image-size is {size}, but frames are stored at up to 224 px.")
    require(length <= MAX_STEPS, f"--steps is {length}, but the limit is {MAX_STEPS:,}. Collect more episodes.")
    job = partial(play, simulator, policy, length, seed)
    batches = [(first, min(BATCH, episodes - first)) for first in range(0, episodes, BATCH)]
    workers = min(len(os.sched_getaffinity(0)), len(batches)) if sys.platform == "linux" else 1

    def observed(index: int, path: np.ndarray, taken: np.ndarray) -> Episode:
        rng = np.random.default_rng([seed, index, 1])
        return Episode({simulator.modality: simulator.observe(path, size, rng)}, taken, path)

    def stream() -> Iterator[Episode]:
        with ExitStack() as stack:
            played: Iterator[tuple[np.ndarray, np.ndarray]] = map(job, batches)
            if simulator.slow and policy is None and workers > 1:
                # Forked workers need no `if __name__ == "__main__"` in the caller, and they never touch torch.
                pool = multiprocessing.get_context("fork").Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN))
                played = stack.enter_context(pool).imap(job, batches)
            drawers = stack.enter_context(ThreadPoolExecutor(min(workers, 8)))
            for (first, count), (paths, actions) in zip(batches, played, strict=True):
                yield from drawers.map(observed, range(first, first + count), paths, actions)
                progress("collect", (first + count) / episodes, f"{first + count} episodes")

    origin = {"env": type(simulator).__name__, "seed": seed}
    return write_dataset(stream(), out, action_space=simulator.action_space, origin=origin, overwrite=overwrite)


def play(
    simulator: Simulator, policy: Policy | None, steps: int, seed: int, batch: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The states and actions of a batch of episodes. Each batch has its own seed, so workers change nothing."""
    rng, count = np.random.default_rng([seed, batch[0]]), batch[1]
    first, behaviour = (
        (simulator.sample_states(count, rng), policy(count, rng)) if policy else simulator.begin(count, rng)
    )
    states, actions = [first], []
    for _ in range(steps):
        actions.append(behaviour(states[-1]))
        states.append(simulator.step(states[-1], actions[-1], rng))
    return np.stack(states, 1), np.stack(actions, 1)
