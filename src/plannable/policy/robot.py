"""An agent for real robots, which keeps its rate however long a plan takes. It needs no torch."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from plannable.data.observations import Observation, Seen
from plannable.data.schema import differ
from plannable.policy.interface import Decision, Service
from plannable.policy.safety import Faults
from plannable.policy.stepping import Chunk, History, ServedAgent
from plannable.runtime.errors import PlannableError, require, require_positive, required
from plannable.tasks.base import Task


class RobotAgent(ServedAgent):
    """It never waits for a plan: the next chunk is planned while this one runs. With no plan to follow, it holds.

    Its status is also "late" while it holds for a plan, and "fault" while the service fails.
    """

    _takes_batches = False

    def __init__(
        self,
        service: Service,
        *,
        rate: float | None = None,
        actions: Literal["relative", "absolute"] | None = None,
        max_change: Any = None,
        rest: Any = None,
        keep_observations: bool = False,
    ) -> None:
        """`act` returns `rate` times a second.

        That and the kind of `actions` are needed only if the model lacks them.
        """
        super().__init__(service, keep_observations=keep_observations, max_change=max_change, rest=rest)
        require_positive(rate=rate)
        require(
            not differ(rate, self._schema.rate),
            f"The model learned from steps at {self._schema.rate or 0:.4g} Hz, so at {rate or 0:.4g} Hz its plans "
            "would move the robot otherwise than it predicts. Leave rate out.",
        )
        self._period = 1 / required(rate or self._schema.rate, "The model's data had no clock, so pass rate=.")
        self._take_kind(actions)
        require(rest is not None or not self._profile.space.choices, "Say which choice is safe, with rest=.")
        self._worker = ThreadPoolExecutor(1)
        self._job: tuple[History, int, Future[tuple[Decision, np.ndarray, np.ndarray]]] | None = None
        self._due, self._last, self._is_unchecked = -math.inf, np.full((1, len(self._limits.rest)), np.nan), False
        self._follows_plan = False  # whether the commands so far in this chunk are those that the next plan assumes
        self._was_held = True  # whether those are a hold
        self.missed = 0  # steps for which `act` was called more than a period late

    def reset(self, goal: Observation | Task, target: Any = None) -> None:
        """For absolute actions, `target` is the one in force now. It is needed only where no sensor tells it."""
        if self._has_paused():
            self._forget_motion()
        last = self._last if target is None else self._limits.checked(target, "target")
        is_sensed = [x.sensor is not None for x in self._limits.dimensions]
        require(
            (np.isfinite(last) | np.isfinite(self._limits.at_rest({}, 1)) | is_sensed).all(),
            "A hold repeats the last target, so give the present one: reset(goal, target).",
        )
        super().reset(goal)
        self._last, self._is_unchecked = last, target is None
        self._reset_at = time.monotonic()

    def act(self, observation: Observation, last_action: Any = None) -> np.ndarray:
        """Give it the function that reads the sensors, and it reads them on the tick, when the last action has run."""
        require(self._batch is not None, "The agent has no goal. Call agent.reset(goal_observation) first.")
        now, block = time.monotonic(), self._profile.action_block
        if self._steps and self._has_paused():  # the world has moved on, so skip to a chunk with no plan
            self._steps, self._frames, self._done = (self._steps // block + 2) * block, [], []
            self._forget_motion()
        elif now > max(self._due, self._reset_at) + block * self._period and not self._is_unchecked:
            self._is_unchecked = True  # the target that `reset` was told may have gone stale
        elif self._has_paused() and self._is_unchecked:
            self._forget_motion()
        if now > self._due + self._period:
            self.missed, self._due = self.missed + (self._steps > 0), now
        time.sleep(max(0.0, self._due - now))
        self._due += self._period
        action = super().act(observation, last_action)
        self._follows_plan &= self.status != "fault" or self._was_held
        return action

    def _take_kind(self, actions: str | None) -> None:
        require(
            actions in (None, "relative", "absolute"), f"actions must be 'relative' or 'absolute', not {actions!r}."
        )
        known = self._schema.action_kind
        require(actions or known != "unknown", "The model's data did not show its kind of action, so pass actions=.")
        anchors = list(self._schema.relative_to)
        offsets = f"They are offsets from {anchors}, which the robot's code adds back. " if anchors else ""
        require(
            {actions, known} != {"absolute", "relative"},
            f"The model's actions are {known}, not {actions}, so the robot would misread every command. {offsets}"
            "If the model is wrong, import its data with --action-kind and train again.",
        )
        kind: Any = actions or "unknown"
        dimensions = [replace(x, kind=kind) if x.kind == "unknown" else x for x in self._limits.dimensions]
        self._limits = replace(self._limits, dimensions=dimensions)

    def _has_paused(self) -> bool:
        return time.monotonic() > self._due + self._profile.action_block * self._period

    def _forget_motion(self) -> None:
        """After a pause the robot is at rest, and someone may have moved it."""
        self._last, self._is_unchecked = np.where(self._limits.is_absolute, self._last, np.nan), True

    def _read(self, observation: Any, last_action: Any) -> tuple[Seen, Faults]:
        try:
            self._note_executed(last_action)
            self._is_unchecked &= last_action is None
            seen, faults = super()._read(observation() if callable(observation) else observation, None)
        except Exception as error:  # a camera's driver may raise anything, and the robot still needs a command
            self.fault = error
            return {}, {str(error): np.ones(1, bool)}
        if self._is_unchecked:
            trusted = self._faults_of(seen)[1]
            trusted = {name: x for name, x in trusted.items() if not np.array_equal(x, self._frozen.get(name, ()))}
            sensed, is_told = self._limits.at_rest(trusted, 1), [x.sensor is not None for x in self._limits.dimensions]
            self._is_unchecked = bool(np.isnan(sensed[0, is_told]).any())
            # A target far from a sound reading is no hold. With no such reading, the one in force is the best known.
            if not self._is_unchecked and self._limits.lies_far(self._last, trusted, self._profile.safety.lead).any():
                self._last = np.where(is_told, sensed, self._last)
        return seen, faults

    def _next_chunk(
        self, step: int, frames: list[Seen], done: Chunk | None, is_sound: np.ndarray, is_faulty: np.ndarray
    ) -> None:
        self._collect(step)
        self._was_held, self._follows_plan = bool((self._holds | is_faulty).all()), True
        if self._job is None and not is_faulty.any() and np.isfinite(self._last).all():
            limits, block, history = self._limits, self._profile.action_block, self._history
            committed = limits.held(self._last, block) if self._was_held else limits.followed(self._chunk, self._last)
            asked = (self._goal, committed, self._plan, self._goal_is_whole, None, self._own_limit, self._task)

            def decide() -> tuple[Decision, np.ndarray, np.ndarray]:
                state = history.advance(step, frames, done, is_sound)
                return self.policy.plan(state, *asked), self._gaps(state, frames[-1]), self._is_odd(frames[-1])

            self._job = history, step + 1, self._worker.submit(decide)

    def _collect(self, step: int) -> None:
        """Follow the plan for this very step, if there is one. A plan for an earlier one is stale."""
        self._statuses[:], self._holds[:] = "late" if step else "idle", True
        self._chunk = np.full_like(self._chunk, np.nan)
        if self._job is None or not self._job[2].done():
            return
        (*meant_for, job), self._job = self._job, None
        if error := job.exception():
            self._statuses[:], self.fault = "fault", error
        elif meant_for == [self._history, step] and self._follows_plan:
            self._follow(*job.result())
            if not self._profile.is_reliable:
                self._holds[:] = True
                self.fault = PlannableError(
                    "The agent holds, since its model predicts no better than “nothing changes”."
                )
