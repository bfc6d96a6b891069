"""Any Gymnasium environment, seen as the store and the agent see things."""

import functools
import importlib
import importlib.util
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, cast

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from plannable.data.episode import PIXELS, SENSORS, ActionSpace, Episode, words
from plannable.data.images import as_rgb_bytes, shrink
from plannable.runtime.errors import PlannableError, require

Observe = Literal["pixels", "vector", "both"]
Policy = Callable[[Any], Any]
"""From the environment's own observation to one of its actions."""

LONGEST_HOLD = 12  # steps for which a random action is kept
CALM, LEAST_SCALE = 0.75, 1 / 16


class GymnasiumEnv:
    """Frames are the observation if that has images, and otherwise what the environment renders.

    Each key of a Dict observation is a modality of its own, apart from goals, which are no part of the world.
    """

    def __init__(self, env: str | gym.Env, observe: Observe | None, size: int, options: Mapping[str, Any]) -> None:
        """With no `observe` it is pixels if there are any, or all of a Dict that has images."""
        self.env = _made(env, options, observe != "vector") if isinstance(env, str) else env
        self.name = self.env.spec.id if self.env.spec else type(self.env.unwrapped).__name__
        self._size = size
        space = self.env.observation_space
        lone = {PIXELS if _is_picture(space) else SENSORS: space}
        leaves = dict(_leaves(space)) if isinstance(space, gym.spaces.Dict) else lone
        self.unused = [key for key, leaf in leaves.items() if "goal" in words(key) or isinstance(leaf, gym.spaces.Text)]
        if len(self.unused) == len(leaves):
            self.unused = [key for key in self.unused if "achieved" not in words(key)]
        self._spaces = {key: leaf for key, leaf in leaves.items() if key not in self.unused}
        self._cameras = [key for key, leaf in self._spaces.items() if _is_picture(leaf)]
        self._vectors = [key for key in self._spaces if key not in self._cameras]
        has_pixels = self._cameras or self.env.render_mode == "rgb_array"
        self.observe = observe or ("both" if self._cameras and self._vectors else "pixels" if has_pixels else "vector")
        require(has_pixels or self.observe == "vector", f"{self.name} renders no 'rgb_array'. Use --observe vector.")
        require(self.observe == "pixels" or self._vectors, f"{self.name} observes images only. Use --observe pixels.")
        self.action_space = _action_space(self.env.action_space, self.name)
        self.native: Any = None
        self.reward, self.has_terminated = 0.0, False  # at the latest step
        self._info: dict[str, Any] = {}
        if isinstance(env, str):
            weakref.finalize(self, self.env.close)

    @functools.cached_property
    def action_scale(self) -> float:
        """The share of the action range that random actions use. Finding it takes random actions, and resets.

        It is halved while that calms a system that would otherwise forget its state within one chunk.
        """
        if self.action_space.choices or not self._vectors:
            return 1.0
        scale, calm = 1.0, self._persistence(1.0)
        while calm < CALM and scale > LEAST_SCALE:
            calm, before = self._persistence(scale / 2), calm
            if calm < before + 0.03:
                break
            scale /= 2
        return scale

    def reset(self, seed: int) -> None:
        self.native, self._info = self.env.reset(seed=seed)

    def step(self, action: np.ndarray) -> bool:
        """Take an action as it is stored, and say whether the episode has ended."""
        space: Any = self.env.action_space
        is_choice = self.action_space.choices
        native = int(action[0] + space.start) if is_choice else action.reshape(space.shape).astype(space.dtype)
        self.native, reward, terminated, truncated, self._info = self.env.step(native)
        self.reward, self.has_terminated = float(np.asarray(reward).sum()), bool(terminated)
        return terminated or truncated

    def has_succeeded(self) -> bool | None:
        """Give the environment's own word on the latest step, if it has one."""
        return next((bool(self._info[key]) for key in ("success", "is_success") if key in self._info), None)

    def follow(self, actions: Float[np.ndarray, "steps action"]) -> bool:
        """Take them until the episode ends, and say whether it has."""
        return any(map(self.step, actions))

    def observation(self) -> dict[str, np.ndarray]:
        found = {} if self.observe == "pixels" else {key: self._vector(key) for key in self._vectors}
        return (
            found if self.observe == "vector" else {key: self._frame(key) for key in self._cameras or [PIXELS]} | found
        )

    def state(self) -> Float[np.ndarray, "state"] | None:
        """Give a copy, since an environment may update its own array in place."""
        if isinstance(self._info.get("state"), np.ndarray):
            return self._info["state"].flatten()
        return self._all_vectors() if self._vectors else None

    def achieved_goal(self) -> Float[np.ndarray, "goal"] | None:
        """Give what a goal-conditioned environment itself compares with its goals."""
        has_goals = isinstance(self.native, Mapping) and hasattr(self.env.unwrapped, "compute_reward")
        return np.array(self.native["achieved_goal"]).ravel() if has_goals and "achieved_goal" in self.native else None

    def reward_for(self, achieved: np.ndarray, goal: np.ndarray) -> float:
        shape, env = np.shape(self.native["achieved_goal"]), cast(Any, self.env.unwrapped)
        return float(env.compute_reward(achieved.reshape(shape), goal.reshape(shape), self._info))

    def random_actions(
        self, steps: int, rng: np.random.Generator, scale: float | None = None
    ) -> Float[np.ndarray, "steps action"]:
        """Each is held for a while, since white noise cancels out and gets nowhere. Some lie on the limits."""
        space = self.action_space
        low, high = np.array([space.low, space.high])
        draws = 0.5 + (scale or self.action_scale) * rng.uniform(-0.65, 0.65, (steps, len(low))).clip(-0.5, 0.5)
        actions = rng.integers(space.choices, size=(steps, 1)) if space.choices else low + (high - low) * draws
        return actions.repeat(rng.integers(1, LONGEST_HOLD + 1, steps), 0)[:steps].astype(np.float32)

    def episode(self, steps: int, seed: int, policy: Policy | None) -> Episode:
        width = len(self.action_space.low)
        actions = (
            np.empty((steps, width), np.float32) if policy else self.random_actions(steps, np.random.default_rng(seed))
        )
        self.reset(seed)
        seen, states, rewards = [self.observation()], [self.state()], []
        for step in range(steps):
            if policy:
                actions[step] = self._stored(policy(self.native))
            ended = self.step(actions[step])
            seen.append(self.observation())
            states.append(self.state())
            rewards.append(self.reward)
            if ended:
                break
        observations = {name: np.stack([each[name] for each in seen]) for name in seen[0]}
        state, earned = None if states[0] is None else np.array(states), np.array(rewards)
        is_finite = np.isfinite(earned).all()
        return Episode(
            observations, actions[: len(earned)], state, earned if is_finite else None, None, self.has_terminated
        )

    def _persistence(self, scale: float) -> float:
        """Give the mean correlation between the observation's varying values and the same 5 steps later."""
        pairs: list[tuple[np.ndarray, np.ndarray]] = []
        for seed in range(16):
            self.reset(seed)
            path = [self._all_vectors()]
            for action in self.random_actions(60, np.random.default_rng(seed), scale):
                if self.step(action):
                    break
                path.append(self._all_vectors())
            pairs += zip(path, path[5:], strict=False)
        if not pairs:
            return 0.0
        before, after = np.array(pairs).transpose(1, 0, 2)
        change, spread = np.square(after - before).mean(0), before.var(0) + after.var(0)
        return float(1 - np.mean(change[change > 0] / spread[change > 0])) if change.any() else 1.0

    def _stored(self, action: Any) -> np.ndarray:
        values, space = np.asarray(action, np.float32).ravel(), self.action_space
        require(
            values.size == len(space.low) and np.isfinite(values).all(),
            f"The policy gave {action!r}, but {self.name} takes an action of {self.env.action_space}.",
        )
        first_choice = getattr(self.env.action_space, "start", 0)
        return values - first_choice if space.choices else values.clip(space.low, space.high)

    def _native(self, key: str) -> Any:
        if not isinstance(self.env.observation_space, gym.spaces.Dict):
            return self.native
        parts = [key] if key in self.native else key.split("/")
        return functools.reduce(lambda x, part: x[part], parts, self.native)

    def _vector(self, key: str) -> Float[np.ndarray, "width"]:
        values = np.array(gym.spaces.flatten(self._spaces[key], self._native(key)))
        return values if values.dtype == np.float64 else values.astype(np.float32)

    def _all_vectors(self) -> Float[np.ndarray, "width"]:
        return np.concatenate([self._vector(key) for key in self._vectors])

    def _frame(self, key: str) -> np.ndarray:
        try:
            frame = self._native(key) if self._cameras else self.env.render()
        except Exception as error:  # each renderer fails in its own way, such as with no display
            raise PlannableError(
                f"{self.name} cannot render ({error}). Use --observe vector, or set MUJOCO_GL=egl."
            ) from None
        return np.array(shrink(as_rgb_bytes(np.asarray(frame)[None], key), self._size)[0])


def _leaves(space: gym.spaces.Dict, prefix: str = "") -> Iterator[tuple[str, gym.Space]]:
    for key, part in space.items():
        yield from _leaves(part, f"{prefix}{key}/") if isinstance(part, gym.spaces.Dict) else [(f"{prefix}{key}", part)]


def _is_picture(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 1


def _made(name: str, options: Mapping[str, Any], render: bool) -> gym.Env:
    """Make it with no time limit of its own, since collection and suites set theirs."""
    if os.environ.get("MUJOCO_GL") == "osmesa" and importlib.util.find_spec("triton"):
        importlib.import_module("triton")  # each has an LLVM of its own, and Triton's crashes if it loads second
    try:
        env = gym.make(name, max_episode_steps=-1, **options)
        if render and "rgb_array" in env.metadata.get("render_modes", ()) and "render_mode" not in options:
            env.close()
            env = gym.make(name, max_episode_steps=-1, render_mode="rgb_array", **options)
    except (gym.error.Error, ImportError, TypeError) as error:
        raise PlannableError(
            f"There is no environment '{name}' to be had: {error} Choose a Gymnasium id, or tworoom, maze, pusht, "
            "cube, dose or cliff."
        ) from None
    return env


def _action_space(space: gym.Space, name: str) -> ActionSpace:
    if isinstance(space, gym.spaces.Discrete):
        return ActionSpace.discrete(int(space.n))
    if not (isinstance(space, gym.spaces.Box) and space.is_bounded()):
        raise PlannableError(
            f"{name} takes actions of {space}, but plannable needs a bounded Box or a Discrete. Wrap it."
        )
    return ActionSpace(tuple(space.low.ravel().tolist()), tuple(space.high.ravel().tolist()))
