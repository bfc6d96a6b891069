"""What collection and evaluation need of an environment: many copies of it, stepped together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from jaxtyping import Bool, Float, Shaped

from plannable.data.episode import PIXELS, ActionSpace
from plannable.runtime.errors import require

States = Float[np.ndarray, "n state"]
Actions = Float[np.ndarray, "n action"]
Behaviour = Callable[[States], Actions]
"""A logging policy. It may read the true state, as no agent does."""


class Simulator(ABC):
    """A batch of environments, described wholly by an array of their states."""

    action_space: ClassVar[ActionSpace]
    state_names: ClassVar[tuple[str, ...]]
    modality: ClassVar[str] = PIXELS
    episode_steps: ClassVar[int] = 100  # of a collected episode
    training_size: ClassVar[int] = 64  # pixels a side, when collecting
    velocities: ClassVar[int] = 0  # the last values of a state, which no single frame shows
    distance_unit: ClassVar[str] = "units"
    slow: ClassVar[bool] = False  # whether collecting is worth several processes

    @abstractmethod
    def sample_states(self, count: int, rng: np.random.Generator) -> States: ...

    @abstractmethod
    def step(self, states: States, actions: Actions, rng: np.random.Generator) -> States: ...

    @abstractmethod
    def observe(self, states: States, size: int, rng: np.random.Generator) -> Shaped[np.ndarray, "n ..."]:
        """Give images of `size` pixels a side, or sensor readings."""

    @abstractmethod
    def reached(self, states: States, goals: States) -> Bool[np.ndarray, "n"]: ...

    @abstractmethod
    def behaviour(self, count: int, rng: np.random.Generator) -> Behaviour:
        """Give a fresh logging policy for `count` episodes."""

    def distance(self, states: States, goals: States) -> Float[np.ndarray, "n"]:
        """Say how far each state really is from its goal, in `distance_unit`."""
        return np.linalg.norm(states - goals, axis=1)

    def begin(self, count: int, rng: np.random.Generator) -> tuple[States, Behaviour]:
        """Give the first states of `count` logged episodes, and their policy."""
        return self.sample_states(count, rng), self.behaviour(count, rng)

    def is_worth_reaching(self, starts: States, goals: States) -> Bool[np.ndarray, "n"]:
        """Say which pairs of logged states make a real task."""
        return np.ones(len(starts), bool)

    def at_rest(self, states: States) -> States:
        """Give whole states with no velocity, from logged ones that may lack it."""
        known = len(self.state_names) - self.velocities
        require(
            states.shape[1] in (known, len(self.state_names)),
            f"A state has {states.shape[1]} values, but this environment's are {', '.join(self.state_names)}.",
        )
        return np.pad(states[:, :known], ((0, 0), (0, self.velocities))).astype(np.float32)

    def size_for(self, modalities: Mapping[str, tuple[int, ...]], action_width: int) -> int:
        """Give the size at which to draw frames for a model, once it is known to fit this environment."""
        require(
            list(modalities) == [self.modality] and action_width == self.action_space.width,
            f"The model observes {list(modalities)} and has actions of width {action_width}, but this environment "
            f"gives '{self.modality}' and takes {self.action_space.width}. Choose the one that it was trained on.",
        )
        return modalities[self.modality][0]


class SimulatorEnv(gym.Env[np.ndarray, np.ndarray]):
    """One copy of a simulator, as a Gymnasium environment.

    `reset` takes the options "state" and "goal". With a goal, reaching it pays 1 and ends the episode.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, simulator: Simulator, image_size: int, render_mode: str | None) -> None:
        self.simulator, self.image_size, self.render_mode = simulator, image_size, render_mode
        low, high = np.array([simulator.action_space.low, simulator.action_space.high], np.float32)
        self.action_space = gym.spaces.Box(low, high)
        self._state = simulator.sample_states(1, self.np_random)
        self._goal: States | None = None
        example = self._observe()
        if example.ndim == 1:
            self.metadata = {"render_modes": []}
        low, high = (0, 255) if example.dtype == np.uint8 else (-np.inf, np.inf)
        self.observation_space = gym.spaces.Box(low, high, example.shape, example.dtype.type)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        given = {key: self._state_of(value, key) for key, value in (options or {}).items()}
        self._state = given.get("state", self.simulator.sample_states(1, self.np_random))
        self._goal = given.get("goal")
        return self._observe(), {"state": self._state[0].copy()}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        actions = _row(action, len(self.simulator.action_space.low), "action")
        self._state = self.simulator.step(self._state, actions, self.np_random)
        done = self._goal is not None and bool(self.simulator.reached(self._state, self._goal)[0])
        return self._observe(), float(done), done, False, {"state": self._state[0].copy()}

    def render(self) -> Any:
        return self._observe() if self.render_mode == "rgb_array" else None

    def _state_of(self, given: Any, name: str) -> States:
        row = _row(given, np.size(given), name)
        return row if row.size == len(self.simulator.state_names) else self.simulator.at_rest(row)

    def _observe(self) -> np.ndarray:
        return self.simulator.observe(self._state, self.image_size, self.np_random)[0]


def _row(given: Any, width: int, name: str) -> np.ndarray:
    row = np.array(given, np.float32).reshape(1, -1)
    require(row.size == width and np.isfinite(row).all(), f"The {name} must be {width} finite numbers: {given}.")
    return row
