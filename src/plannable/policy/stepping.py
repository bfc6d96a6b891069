"""The one acting loop: an observation in and a safe command out, with a decision after each chunk.

It needs no torch.
"""

import math
import uuid
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from plannable.data.inference import is_moving
from plannable.data.observations import Observation, Seen
from plannable.data.schema import Field
from plannable.data.transitions import Sink, Trail, Transitions
from plannable.policy.interface import Decision, Policy, Service
from plannable.policy.progress import ProgressWatch
from plannable.policy.safety import CommandLimits, Faults, FreezeWatch, faults_of
from plannable.runtime.errors import PlannableError, require
from plannable.tasks.base import Task
from plannable.tasks.goals import Grounded, as_goal

Chunk = Float[np.ndarray, "n block action"]


class SteppedAgent:
    """Give it a batch of observations, and it drives that many environments at once."""

    status: Any
    """Why it does what it does, or for a batch an array of those.

    It is "idle" before the first decision, and "ok" under a plan that the model trusts. It is "uncertain" under one
    that the model does not. It is "constraint" if every plan breaks that, and "fault" if a sensor has one. It is
    "reached" at the goal, and "stuck" where it would be "ok" but has stopped making progress.
    """
    holding: Any
    """Whether its command is a hold. That is so under "constraint", "fault" and "reached", and far outside the data."""
    fault: BaseException | None
    """The latest fault."""

    _takes_batches = True
    _steps: int  # since the reset
    _last: Float[np.ndarray, "n action"]  # the command in force, with NaN where that is not known yet
    _before: Float[np.ndarray, "n action"]  # and the one before it
    _chunk: Chunk  # that is being followed
    _plan: Float[np.ndarray, "n steps action"] | None  # that it begins
    _statuses: np.ndarray
    _holds: Bool[np.ndarray, "n"]
    _is_sound: Bool[np.ndarray, "n"]  # whether the sensors have worked throughout this chunk
    _frames: list[Seen]  # of this chunk
    _done: list[Float[np.ndarray, "n action"]]  # the commands of this chunk that have run
    _goal_faults: Faults
    _task: Task | None = None  # None stands for reaching an observation

    def __init__(
        self, policy: Policy, sink: Sink | None, keep_observations: bool, max_change: Any = None, rest: Any = None
    ) -> None:
        self.policy, self._sink, self._keeps = policy, sink, keep_observations and sink is not None
        self._profile, self._schema = policy.profile, policy.profile.schema
        self._limits = CommandLimits.of(self._profile.space, self._schema).tightened(max_change, rest)
        self._own_limit = None if max_change is None else np.minimum(self._limits.max_change, 1e30).clip(1e-30)
        self._batch: tuple[int, ...] | None = None
        self._frozen: Seen = {}  # the readings at the latest freeze
        self.status, self.holding, self.fault, self.decisions = "idle", False, None, 0

    def reset(self, goal: Observation | Task) -> None:
        """Forget the past, and head for `goal`: all or part of an observation, a path, a sentence or a task."""
        goal = as_goal(goal, self._profile.inputs)
        if isinstance(goal, Task):
            self._pursue(goal, self._embedded(goal))
            return
        seen, batch = self._profile.inputs.checked(goal)
        latent = self.policy.encode(seen).latent
        self._begin(batch)
        self._task, self._goal = None, latent
        # A goal that leaves modalities out stands for many states, and need not lie near any one of them.
        self._goal_is_whole = len(seen) == len(self._profile.modalities)
        self._goal_names, self._goal_is_odd = list(seen), self._is_odd(seen)
        self._goal_faults = {f"in the goal, {fault}": rows for fault, rows in self._faults_of(seen)[0].items()}

    def act(self, observation: Observation, last_action: Any = None) -> np.ndarray:
        """Give the next raw action. Call it at every step of the environment.

        `last_action` is what really ran at the previous step, if that is not what this returned. The next command is
        limited from there, and that is what the model is told and the ledger stores.
        """
        require(self._batch is not None, "The agent has no goal. Call agent.reset(goal_observation) first.")
        seen, faults = self._read(observation, last_action)
        is_faulty = self._watch(seen, faults)
        step, within = divmod(self._steps, self._profile.action_block)
        frames = [*self._frames, self._kept(seen)] if self._keeps or not within else self._frames
        if not within:
            is_sound = self._is_sound & ~is_faulty
            done = np.stack(self._done, 1) if len(self._done) == self._profile.action_block else None
            self._next_chunk(step, frames, done, is_sound, is_faulty)
            frames, self._done, self._is_sound = frames[-1:], [], np.ones_like(is_faulty)
        self._statuses[is_faulty], self._holds = "fault", self._holds | is_faulty
        self._is_sound &= ~is_faulty
        command = self._command(self._chunk[:, within], is_faulty)
        self._frames, self._steps = frames, self._steps + 1
        self._before, self._last = self._last, command.astype(np.float64)
        self._done.append(command)
        self.status, self.holding = (self._shaped(x.copy()) for x in (self._statuses, self._holds))
        action = command.reshape(*self._batch or (), -1).copy()
        return action[..., 0].astype(np.int64)[()] if self._profile.space.choices else action

    def narrow(self, keep: Bool[np.ndarray, "n"]) -> None:
        """Carry on with only some of a batch with one axis, such as the episodes that have not ended."""
        self._batch = (int(keep.sum()),)
        for name in (
            "_goal",
            "_last",
            "_before",
            "_chunk",
            "_plan",
            "_statuses",
            "_holds",
            "_is_sound",
            "_goal_is_odd",
        ):
            if (rows := getattr(self, name, None)) is not None:
                setattr(self, name, rows[keep])
        self._done = [commands[keep] for commands in self._done]
        self._goal_faults, *self._frames = (
            {k: x[keep] for k, x in d.items()} for d in (self._goal_faults, *self._frames)
        )
        self._history.narrow(keep)
        self._freezes.narrow(keep)
        self._progress.narrow(keep)

    def _embedded(self, task: Task) -> np.ndarray:
        if isinstance(task, Grounded):
            if shown := task.shown(self._profile.inputs):
                faults = self._faults_of(self._profile.inputs.checked(shown)[0])[0]
                require(not faults, f"In the goal, {next(iter(faults), '')}.")
            return self.policy.ground(task)
        return np.asarray(task.embed(lambda observation: self.policy.encode(observation).latent), np.float32)

    def _pursue(self, task: Task, embedding: np.ndarray) -> None:
        self._begin(batch := embedding.shape[:-1])
        self._task, self._goal_is_whole = task, task.is_place
        self._goal = embedding.reshape(math.prod(batch), embedding.shape[-1])

    def _share_goal(self, batch: tuple[int, ...]) -> None:
        """One goal may serve a whole batch."""
        count, kept = math.prod(batch), (self._goal_names, self._goal_is_odd, self._goal_faults)
        self._begin(batch)
        self._goal = np.broadcast_to(self._goal, (count, self._goal.shape[1]))
        self._goal_names, self._goal_is_odd = kept[0], kept[1].repeat(count)
        self._goal_faults = {fault: rows.repeat(count) for fault, rows in kept[2].items()}

    def _begin(self, batch: tuple[int, ...]) -> None:
        require(self._takes_batches or not batch, "A robot has one goal, with no batch axes.")
        count, profile = math.prod(batch), self._profile
        self._batch, self._steps, self.status, self.holding = batch, 0, "idle", False
        self._history = History(self.policy, count, self._sink, self._keeps)
        self._freezes = FreezeWatch(self._schema, profile.safety)
        self._last = self._before = np.full((count, len(profile.space.low)), np.nan)
        self._chunk = np.full((count, profile.action_block, len(profile.space.low)), np.nan, np.float32)
        self._statuses, self._holds = np.full(count, "idle", "U10"), np.ones(count, bool)
        self._is_sound, self._plan = np.ones(count, bool), None
        self._frames, self._done, self._goal_faults = [], [], {}
        self._progress, self._goal_names = ProgressWatch(count, profile.safety), list(profile.modalities)
        self._goal_is_odd = np.zeros(count, bool)

    def _read(self, observation: Observation, last_action: Any) -> tuple[Seen, Faults]:
        seen, batch = self._profile.inputs.checked(observation, must_be_finite=False)
        if batch and self._takes_batches and not (self._batch or self._steps):
            self._share_goal(batch)
        require(batch == self._batch, f"The agent was reset with the batch shape {self._batch}, not {batch}.")
        self._note_executed(last_action)
        return seen, {}

    def _note_executed(self, last_action: Any) -> None:
        if last_action is not None:
            self._last = self._limits.checked(last_action, "last_action", len(self._last))
            self._done[-1:] = [self._last.astype(np.float32)] if self._done else []

    def _watch(self, seen: Seen, faults: Faults) -> Bool[np.ndarray, "n"]:
        """Say which rows have a fault. A command that is not known yet is taken from the sensors that work."""
        found, trusted = self._faults_of(seen)
        is_far = self._limits.lies_far(self._last, trusted, self._profile.safety.lead)
        was_moving = is_moving(self._last, self._before, self._limits.dimensions) | is_far.any(1)
        frozen = self._freezes.see(seen, was_moving, is_far)
        self._frozen = {name: x.copy() for name, x in trusted.items()} if frozen else self._frozen
        if np.isnan(self._last).any():
            self._last = np.where(np.isnan(self._last), self._limits.at_rest(trusted, len(self._last)), self._last)
        faults = faults | self._goal_faults | found | frozen
        if faults and seen:
            self.fault = PlannableError(f"The agent holds, since {next(iter(faults))}.")
        return np.any([*faults.values(), np.zeros(len(is_far), bool)], 0)

    def _faults_of(self, seen: Seen) -> tuple[Faults, Seen]:
        return faults_of(seen, self._schema, self._profile.safety)

    def _kept(self, seen: Seen) -> Seen:
        """Give a finite copy, since a camera's driver may write its next frame into the same buffer."""
        return {
            name: np.nan_to_num(x).clip(-1e9, 1e9) if x.dtype.kind == "f" and not (np.abs(x) < 1e30).all() else x.copy()
            for name, x in seen.items()
        }

    def _next_chunk(
        self, step: int, frames: list[Seen], done: Chunk | None, is_sound: np.ndarray, is_faulty: np.ndarray
    ) -> None:
        if not is_faulty.all():
            state = self._history.advance(step, frames, done, is_sound)
            self._follow(self._decide(state), self._gaps(state, frames[-1]), self._is_odd(frames[-1]))

    def _is_odd(self, seen: Seen) -> Bool[np.ndarray, "n"]:
        """Say where some reading lies well outside its logged range, however familiar the rest is."""
        excess = [self._schema.fields.get(name, Field()).excess(x) for name, x in seen.items()]
        return np.asarray(np.max(excess, 0) > self._profile.safety.beyond)

    def _gaps(self, state: Trail, seen: Seen) -> Float[np.ndarray, "n"]:
        """Measure to the goal in its radii, squared. One that leaves modalities out is compared with the like."""
        latent, shared = state.latent, {name: seen[name] for name in self._goal_names if name in seen}
        if isinstance(self._task, Grounded) and self._profile.goal_radius and self._profile.is_reliable:
            return np.asarray(self._task.gaps(latent, self._goal).min(1) / self._profile.goal_radius)
        if not (self._profile.goal_radius and self._profile.is_reliable and self._goal.shape == latent.shape):
            return np.full(len(latent), np.inf)
        if 0 < len(shared) < len(seen):
            latent = self.policy.encode(shared).latent
        return np.asarray(np.square(latent - self._goal).mean(1) / self._profile.goal_radius)

    def _decide(self, state: Trail) -> Decision:
        last = None if np.isnan(self._last).all() else self._last
        return self.policy.plan(
            state, self._goal, None, self._plan, self._goal_is_whole, last, self._own_limit, self._task
        )

    def _follow(self, decision: Decision, gaps: Float[np.ndarray, "n"], is_odd: Bool[np.ndarray, "n"]) -> None:
        self._chunk = decision.actions[:, : self._profile.action_block]
        self._plan = decision.actions if np.isfinite(decision.actions).all() else None
        self._statuses, self._holds = np.array(decision.status, "U10"), np.array(decision.hold, bool)
        # Where no choice holds still, an uncertain plan is the best there is.
        self._holds &= self._limits.can_rest | ~np.isin(self._statuses, ("uncertain", "reached"))
        progress = self._progress
        progress.see(gaps, np.array(decision.remaining, float).reshape(-1))
        self._statuses[(self._statuses == "ok") & (is_odd | self._goal_is_odd)] = "uncertain"
        self._statuses[(self._statuses == "ok") & progress.is_stuck] = "stuck"
        is_reached = progress.is_reached & ~self._holds
        self._statuses[is_reached] = "reached"
        # What does not stay put by itself, such as a pendulum, is kept at its goal by following the plans.
        self._holds |= is_reached & self._limits.can_rest & (self._limits.is_absolute.all() | ~progress.drifts)
        self.decisions += 1

    def _command(self, planned: Float[np.ndarray, "n action"], is_faulty: np.ndarray) -> Float[np.ndarray, "n action"]:
        command = self._limits.limited(planned, self._last)
        if self._holds.any():
            require(
                self._limits.can_rest,
                f"{self.fault if is_faulty.any() else 'Every plan breaks the constraint.'} But in the data every "
                "choice moved the robot, so it cannot hold. Say which choice is safe, with rest=.",
            )
            held = self._limits.hold(self._last)
            held = np.where(np.isnan(held) & ~is_faulty[:, None], planned, held)  # the policy's own estimate
            command = np.where(self._holds[:, None], held, command).astype(np.float32)
        require(
            np.isfinite(command).all(),
            f"{self.fault if is_faulty.any() else 'The agent holds, since the observation is unfamiliar.'} But a hold "
            "repeats the present target, which it cannot tell from this observation. Pass that as last_action.",
        )
        return command

    def _shaped(self, rows: np.ndarray) -> Any:
        return rows.reshape(self._batch) if self._batch else rows.item()


class ServedAgent(SteppedAgent):
    """It plans through a fleet or a server and reports every chunk there.

    It waits for each plan, which suits a simulator.
    """

    def __init__(
        self, service: Service, *, keep_observations: bool = False, max_change: Any = None, rest: Any = None
    ) -> None:
        super().__init__(service, service, keep_observations, max_change, rest)
        self.service = service


class History:
    """Keeps an episode as the model has seen it, and reports each of its chunks."""

    def __init__(self, policy: Policy, count: int, sink: Sink | None, keep_observations: bool) -> None:
        self._policy, self._sink, self._keeps = policy, sink, keep_observations
        self._names = np.array([uuid.uuid4().hex for _ in range(count if sink else 0)])
        self.trail: Trail | None = None
        self._step, self._sound_chunks = -2, np.zeros(count, int)

    def advance(self, step: int, frames: list[Seen], done: Chunk | None, is_sound: Bool[np.ndarray, "n"]) -> Trail:
        """Give the state at the start of chunk number `step`, to which the chunk `done` and its `frames` have led.

        Where a step was skipped, or the sensors were not `is_sound`, the past is forgotten and nothing is reported.
        """
        profile = self._policy.profile
        before, self.trail = self.trail, None  # until this step is through, so that a second try reports nothing
        here = self._policy.encode(frames[-1])
        if before is None or done is None or step != self._step + 1 or not is_sound.any():
            self._sound_chunks[:] = 0
        else:
            path = before.after(np.nan_to_num(done), here.latent)
            self._sound_chunks = is_sound * (self._sound_chunks + 1)
            self._report(path, frames, self._sound_chunks >= path.actions.shape[1])
            path.latents[~is_sound] = here.latents[~is_sound]
            here = path.last(profile.history)
        self.trail, self._step = here, step
        return here

    def narrow(self, keep: Bool[np.ndarray, "n"]) -> None:
        self._names, self._sound_chunks = self._names[keep[: len(self._names)]], self._sound_chunks[keep]
        self.trail = self.trail and self.trail[keep]

    def _report(self, path: Trail, frames: list[Seen], rows: Bool[np.ndarray, "n"]) -> None:
        if self._sink is None or not rows.any():
            return
        observations = None
        if self._keeps:
            names = [name for name in frames[0] if all(name in frame for frame in frames)]
            observations = [
                {name: np.stack([x[name][row] for x in frames]) for name in names} for row in np.flatnonzero(rows)
            ]
        steps = np.full(rows.sum(), self._step)
        self._sink.submit(
            Transitions(self._policy.profile.encoder, self._names[rows].tolist(), steps, path[rows], observations)
        )
