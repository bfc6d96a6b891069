"""An agent for real robots, which keeps its rate however long a plan takes. It needs no torch."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from plannable.loop.agents import Chunk, Pursuit, ReportingAgent, Seen
from plannable.loop.interface import Decision, Service
from plannable.runtime.errors import require, require_positive


class RobotAgent(ReportingAgent):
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
        self._rest = None if actions == "absolute" else self._checked_rest(rest)
        self._period = 1 / rate
        self._max_change = np.asarray(max_change)
        self._worker = ThreadPoolExecutor(1)
        self._last, self._due = self._rest, -math.inf
        self._job: tuple[Pursuit, int, Future[Decision]] | None = None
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

    def _next_chunk(self, pursuit: Pursuit, step: int, frames: list[Seen]) -> Chunk:
        assert self._last is not None
        planned, last, chunk = self._planned(pursuit, step), self._last, []
        for index in range(self.service.profile.action_block):
            wanted = planned[index] if planned is not None else last if self._rest is None else self._rest
            chunk.append(last := np.clip(wanted, last - self._max_change, last + self._max_change).astype(np.float32))
        committed = np.stack(chunk)
        if self._job is None:
            self._job = pursuit, step + 1, self._worker.submit(pursuit.decide, step, frames, self._chunk, committed)
        return committed

    def _planned(self, pursuit: Pursuit, step: int) -> Chunk | None:
        """The plan for this very step, if there is one to trust. A plan for an earlier one is stale."""
        self.status = "late" if step else "idle"
        if self._job is None or not self._job[2].done():
            return None
        (*meant_for, job), self._job = self._job, None
        if error := job.exception():
            self.status, self.fault = "fault", error
        elif meant_for == [pursuit, step]:
            self.status = job.result().status if np.isfinite(job.result().actions).all() else "fault"
        return job.result().actions if self.status == "ok" else None

    def _checked(self, action: Any, name: str) -> np.ndarray:
        values = np.array(action, np.float32).ravel()
        width = len(self.service.profile.space.low)
        require(values.size == width and np.isfinite(values).all(), f"{name} must be {width} finite numbers: {action}.")
        return values

    def _checked_rest(self, rest: Any) -> np.ndarray:
        space = self.service.profile.space
        if rest is None:
            require(not space.choices, "Say which choice is safe, with rest=.")
            return np.zeros(len(space.low), np.float32)
        values = self._checked(rest, "rest")
        allowed = np.clip(values.round() if space.choices else values, space.low, space.high)
        require((values == allowed).all(), f"rest must be an action of {space}.")
        return values
