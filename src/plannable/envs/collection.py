"""Log episodes from a simulator, many at a time."""

from collections.abc import Callable, Iterator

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


def collect(
    env: str | Simulator,
    out: StrPath,
    episodes: int,
    *,
    steps: int | None = None,
    image_size: int | None = None,
    policy: Callable[[int, np.random.Generator], Behaviour] | None = None,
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
    rng = np.random.default_rng(seed)

    def stream() -> Iterator[Episode]:
        for first in range(0, episodes, BATCH):
            count = min(BATCH, episodes - first)
            states, actions = [simulator.sample_states(count, rng)], []
            behaviour = (policy or simulator.behaviour)(count, rng)
            for _ in range(length):
                actions.append(behaviour(states[-1]))
                states.append(simulator.step(states[-1], actions[-1], rng))
            for path, taken in zip(np.stack(states, 1), np.stack(actions, 1), strict=True):
                yield Episode({simulator.modality: simulator.observe(path, size, rng)}, taken, path)
            progress("collect", (first + count) / episodes, f"{first + count} episodes")

    origin = {"env": type(simulator).__name__, "seed": seed}
    return write_dataset(stream(), out, action_space=simulator.action_space, origin=origin, overwrite=overwrite)
