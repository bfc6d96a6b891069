"""Agents that drive one robot through a fleet or a server, and report every chunk to it. They need no torch."""

import math
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from plannable.data.transitions import Trail, Transitions, by_name, stacked
from plannable.loop.interface import Decision, Service
from plannable.runtime.errors import require, require_positive

Chunk = Float[np.ndarray, "block action"]
Seen = dict[str, np.ndarray]


class _Episode:
    """One pursuit of one goal."""

    def __init__(self, service: Service, goal: Any, keep_observations: bool) -> None:
        self._service, self._keeps, self._name = service, keep_observations, uuid.uuid4().hex
        self._goal, self._step = service.encode(goal).latent, -2
        self._is_whole = len(by_name(goal, service.profile.modalities)) >= len(service.profile.modalities)
        self._trail: Trail | None = None
        self._previous: np.ndarray | None = None

    def decide(self, step: int, frames: list[Seen], done: Chunk | None, committed: Chunk | None) -> Decision:
        """`frames` end with the present. Where a step was skipped, the history begins anew."""
        service, profile = self._service, self._service.profile
        before, self._trail = self._trail, None  # until this step is through, so that a second try reports nothing
        here = service.encode(frames[-1])
        if before is not None and done is not None and step == self._step + 1:
            path = before.after(done, here.latent)
            trails, observations = (
                Trail(path.latents[None], path.actions[None]),
                [stacked(frames)] if self._keeps else None,
            )
            service.submit(Transitions(profile.encoder, [self._name], np.array([self._step]), trails, observations))
            here = path.last(profile.history)
        self._trail, self._step = here, step
        decision = service.plan(here, self._goal, committed, self._previous, self._is_whole)
        self._previous = decision.actions
        return decision


class _ChunkedAgent:
    def __init__(self, service: Service, keep_observations: bool) -> None:
        self.service, self.status, self._keeps = service, "idle", keep_observations
        self._episode: _Episode | None = None

    def _begin(self, goal: Any) -> None:
        self._episode, self.status, self._steps = _Episode(self.service, goal, self._keeps), "idle", 0
        self._frames: list[Seen] = []
        self._chunk: Chunk | None = None

    def act(self, observation: Any) -> np.ndarray:
        """The next raw action, within bounds. Call it at every step of the environment."""
        require(self._episode, "The agent has no goal. Call agent.reset(goal_observation) first.")
        assert self._episode is not None
        profile = self.service.profile
        step, within = divmod(self._steps, profile.action_block)
        frames = [*self._frames, by_name(observation, profile.modalities)] if self._keeps or not within else []
        if not within:
            self._chunk, frames = self._next_chunk(self._episode, step, frames), frames[-1:]
        assert self._chunk is not None
        self._frames, self._steps, action = frames, self._steps + 1, self._chunk[within].copy()
        return action[0].astype(np.int64) if profile.space.choices else action

    def _next_chunk(self, episode: _Episode, step: int, frames: list[Seen]) -> Chunk:
        raise NotImplementedError


class ServedAgent(_ChunkedAgent):
    """It waits for each plan, as `Agent` does, which suits a simulator."""

    def __init__(self, service: Service, *, keep_observations: bool = False) -> None:
        super().__init__(service, keep_observations)

    def reset(self, goal: Any) -> None:
        self._begin(goal)

    def _next_chunk(self, episode: _Episode, step: int, frames: list[Seen]) -> Chunk:
        decision = episode.decide(step, frames, self._chunk, None)
        self.status = decision.status
        return decision.actions[: self.service.profile.action_block]


class RobotAgent(_ChunkedAgent):
    """It never waits for a plan: the next chunk is planned while this one runs. With no plan to trust, it holds."""

    status: str
    """"ok", or why it holds: "idle" at first, then "late", "uncertain", "constraint" or "fault"."""

    def __init__(
        self,
        service: Service,
        *,
        rate: float,
        actions: Literal["relative", "absolute"],
        max_change: float | Float[np.ndarray, "action"] = math.inf,
        rest: Any = None,
        keep_observations: bool = False,
    ) -> None:
        """
        `act` returns `rate` times a second. `max_change` limits the change of each value from one action to the next.
        A hold repeats the last target if `actions` are "absolute". Otherwise it is `rest`, by default zero.
        """
        super().__init__(service, keep_observations)
        space = service.profile.space
        require_positive(rate=rate)
        require(actions in ("relative", "absolute"), f"actions must be 'relative' or 'absolute', not {actions!r}.")
        require(
            np.size(max_change) in (1, len(space.low)) and (np.asarray(max_change) > 0).all(),
            "max_change must be positive: one number, or one for each value of an action.",
        )
        require(not space.choices or np.isinf(max_change).all(), "Discrete actions have no rate of change to limit.")
        require(not space.choices or rest is not None or actions == "absolute", "Say which choice is safe, with rest=.")
        self._rest = (
            None if actions == "absolute" else self._checked(np.zeros(len(space.low)) if rest is None else rest, "rest")
        )
        is_allowed = (
            self._rest is None or rest is None or (self._rest == np.clip(self._rest, space.low, space.high)).all()
        )
        require(
            is_allowed and not (space.choices and np.any(np.mod(rest or 0, 1))), f"rest must be an action of {space}."
        )
        self._period, self._max_change, self._worker = 1 / rate, np.asarray(max_change), ThreadPoolExecutor(1)
        self._last, self._due = self._rest, -math.inf
        self._job: tuple[_Episode, int, Future[Decision]] | None = None
        self.missed = 0  # steps for which `act` was called more than a period late
        self.fault: BaseException | None = None  # the latest error of the service, or of an observation

    def reset(self, goal: Any, target: Any = None) -> None:
        """For absolute actions, `target` is the one in force now. Later goals may leave it out."""
        self._last = self._last if target is None else self._checked(target, "target")
        require(self._last is not None, "A hold repeats the last target, so give the present one: reset(goal, target).")
        self._begin(goal)
        self._due = -math.inf

    def act(self, observation: Any) -> np.ndarray:
        """Give it the function that reads the sensors, and it reads them on the tick, when the last action has run."""
        now, block = time.monotonic(), self.service.profile.action_block
        if self._due > -math.inf and now > self._due + self._period:
            self.missed += 1
            if now > self._due + block * self._period:  # the world has moved on, so skip to a chunk with no plan
                self._steps, self._frames = (self._steps // block + 2) * block, []
        self._due = now if now > self._due + self._period else self._due
        time.sleep(max(0.0, self._due - now))
        self._due += self._period
        action = super().act(observation() if callable(observation) else observation)
        self._last = np.array(action, np.float32).ravel()
        return action

    def _next_chunk(self, episode: _Episode, step: int, frames: list[Seen]) -> Chunk:
        assert self._last is not None
        planned, last, chunk = self._planned(episode, step), self._last, []
        for index in range(self.service.profile.action_block):
            wanted = planned[index] if planned is not None else last if self._rest is None else self._rest
            chunk.append(last := np.clip(wanted, last - self._max_change, last + self._max_change).astype(np.float32))
        committed = np.stack(chunk)
        if self._job is None:
            self._job = episode, step + 1, self._worker.submit(episode.decide, step, frames, self._chunk, committed)
        return committed

    def _planned(self, episode: _Episode, step: int) -> Chunk | None:
        """The plan for this very step, if there is one to trust. A plan for an earlier one is stale."""
        self.status = "late" if step else "idle"
        if self._job is None or not self._job[2].done():
            return None
        (*meant_for, job), self._job = self._job, None
        if error := job.exception():
            self.status, self.fault = "fault", error
        elif meant_for == [episode, step]:
            self.status = job.result().status if np.isfinite(job.result().actions).all() else "fault"
        return job.result().actions if self.status == "ok" else None

    def _checked(self, action: Any, name: str) -> np.ndarray:
        values, width = np.array(action, np.float32).ravel(), len(self.service.profile.space.low)
        require(values.size == width and np.isfinite(values).all(), f"{name} must be {width} finite numbers: {action}.")
        return values
