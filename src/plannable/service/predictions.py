"""The routes that only read the model. Requests that wait together, and have the same shapes, run as one batch.

Nothing waits for company: a batch is whatever arrived while the last one ran. Quick batches run in the event
loop itself, since handing them to a thread would cost more than they do.
"""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from plannable.data.transitions import Trail
from plannable.fleet.fleet import Fleet
from plannable.model.dynamics import State
from plannable.model.latent_model import check_broadcast, checked_actions
from plannable.model.recipe import MAX_CHUNKS, PLACES
from plannable.policy.local import as_state
from plannable.runtime.errors import require
from plannable.service import schemas
from plannable.service.access import Limits, at_most, overloaded
from plannable.service.converting import answer, decoded, numbers, trail_of
from plannable.tasks.goals import Grounded, Rewarded

QUICK = 0.02  # seconds
MOST_SHAPES = 256

Arrays = dict[str, np.ndarray]
"""With the rows of a request on their first axis."""


@dataclass(frozen=True)
class _Waiting:
    arrays: Arrays
    rows: int
    key: Hashable
    answer: "asyncio.Future[Arrays]"


class Batcher:
    def __init__(self, work: Callable[[Arrays], Arrays], most_rows: int, wait_seconds: float) -> None:
        self._work, self._most_rows, self._wait_seconds = work, most_rows, wait_seconds
        self._queue: list[_Waiting] = []
        self._task: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1)
        self._seconds_per_row: dict[Hashable, float] = {}  # in the last batch of each shape

    async def __call__(self, arrays: Arrays, company: Hashable = None) -> Arrays:
        """It runs only beside requests that ask for the same `company`."""
        if self._estimate(self._queue) > self._wait_seconds:
            raise overloaded()
        key = company, *((name, x.shape[1:], x.dtype) for name, x in arrays.items())
        waiting = _Waiting(arrays, len(next(iter(arrays.values()))), key, asyncio.get_running_loop().create_future())
        self._queue.append(waiting)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await waiting.answer

    def _estimate(self, batch: list[_Waiting]) -> float:
        return sum(waiting.rows * self._seconds_per_row.get(waiting.key, 0) for waiting in batch)

    async def _drain(self) -> None:
        while self._queue:
            await asyncio.sleep(0)  # lets requests that have already arrived join
            batch, rest, rows = list[_Waiting](), list[_Waiting](), 0
            for waiting in self._queue:
                fits = not batch or (waiting.key == batch[0].key and rows + waiting.rows <= self._most_rows)
                (batch if fits else rest).append(waiting)
                rows += waiting.rows * fits
            self._queue = rest
            await self._answer(batch)

    async def _answer(self, batch: list[_Waiting]) -> None:
        """If a batch fails, its requests run alone, so that each hears only of its own fault."""
        joined = {name: np.concatenate([w.arrays[name] for w in batch]) for name in batch[0].arrays}
        began = time.perf_counter()
        try:
            if batch[0].key in self._seconds_per_row and self._estimate(batch) < QUICK:
                results = self._work(joined)
            else:
                results = await asyncio.get_running_loop().run_in_executor(self._thread, self._work, joined)
        except Exception as error:
            for waiting in batch:
                if len(batch) > 1:
                    await self._answer([waiting])
                elif not waiting.answer.done():
                    waiting.answer.set_exception(error)
            return
        if len(self._seconds_per_row) > MOST_SHAPES:
            self._seconds_per_row.clear()
        self._seconds_per_row[batch[0].key] = (time.perf_counter() - began) / sum(w.rows for w in batch)
        first = 0
        for waiting in batch:
            rows = slice(first, first := first + waiting.rows)
            if not waiting.answer.done():
                waiting.answer.set_result({name: x[rows] for name, x in results.items()})


class Predictions:
    def __init__(self, fleet: Fleet, limits: Limits) -> None:
        self._fleet, self._limits, self.router = fleet, limits, APIRouter()
        self._encodings, self._rollouts, self._plans = (
            Batcher(work, rows, limits.wait_seconds)
            for work, rows in ((self._encoded, 256), (self._rolled, limits.batch), (self._planned, limits.plans))
        )
        self.router.post("/encode", response_model=schemas.State)(self.encode)
        self.router.post("/rollout", response_model=schemas.RolloutAnswer)(self.rollout)
        self.router.post("/plan", response_model=schemas.PlanAnswer)(self.plan)
        self.router.post("/branch", response_model=schemas.TreeAnswer)(self.branch)
        self.router.post("/similar", response_model=list[schemas.Memory])(self.similar)

    async def encode(self, query: schemas.Encode) -> Response:
        """Find the state that an observation stands for. Leading axes form a batch."""
        inputs = self._fleet.profile.inputs
        decode = partial(decoded, [query.observation], inputs, self._limits)
        is_quick = isinstance(query.observation, schemas.Packed)
        (observation,) = decode() if is_quick else await run_in_threadpool(decode)
        flat, batch = inputs.checked(observation)
        at_most(math.prod(batch), self._limits.batch, "observations")
        latents = (await self._encodings(flat))["latents"]
        return answer(vars(self._fleet.profile.at(latents.reshape(*batch, -1))), query)

    async def rollout(self, query: schemas.Rollout) -> Response:
        """Predict each chunk of actions, up to the first of a goal, a refusal and 16 chunks."""
        state, profile = self._state(query.state), self._fleet.profile
        actions = self._actions(query.actions, "actions")[..., : MAX_CHUNKS * profile.action_block, :]
        arrays = {"latents": (state.latents, 2), "between": (state.actions, 3), "actions": (actions, 2)}
        rows, batch = _as_rows(arrays | self._goal(query.goal), self._limits.batch, "rollouts")
        return answer(_shaped(await self._rollouts(rows), batch), query)

    async def plan(self, query: schemas.Plan) -> Response:
        """Give the default agent's plan from a state to a goal latent, or for a task."""
        state, block = self._state(query.state), self._fleet.profile.action_block
        arrays = {"latents": (state.latents, 2), "between": (state.actions, 3), **self._goal(query.goal, query.kind)}
        arrays |= {"whole": (np.array(query.goal_is_whole), 0), "kind": (np.array(query.kind), 0)}
        for name, given in (("committed", query.committed), ("previous", query.previous)):
            if given is not None:
                arrays[name] = self._actions(given, name)[..., : (MAX_CHUNKS + 1) * block, :], 2
        require(
            "committed" not in arrays or arrays["committed"][0].shape[-2] == block,
            f"'committed' must be one chunk of {block} actions.",
        )
        width = len(self._fleet.profile.space.low)
        for name, given in (("last_action", query.last_action), ("max_change", query.max_change)):
            if given is not None:
                values = numbers(given, name, may_lack=name == "last_action")
                require(values.shape[-1:] == (width,) and values.size, f"'{name}' must have the shape (..., {width}).")
                arrays[name] = values, 1
        rows, batch = _as_rows(arrays, self._limits.plans, "problems")
        reward = hash(rows["goal"][0].tobytes()) if query.kind == Rewarded.kind else None
        results = await self._plans(rows, (query.kind, reward))
        return answer(_shaped(results, batch) | {"version": results["version"][0]}, query)

    def branch(self, query: schemas.Branch) -> Response:
        """Expand the first k options at every node."""
        model, options = self._fleet.model, self._actions(query.options, "options")
        require(options.ndim == 3, f"'options' must have the shape (options, block, action), not {options.shape}.")
        nodes = sum(min(query.k, len(options)) ** level for level in range(1, query.depth + 1))
        at_most(nodes, self._limits.tree_nodes, "nodes")
        goal = self._goal(query.goal).get("goal", [None])[0]
        require(goal is None or goal.ndim == 1, "A tree has one goal.")
        state = as_state(model, self._state(query.state))
        return answer(vars(model.branch(state, lambda states: options, query.k, query.depth, self._at(goal))), query)

    def similar(self, query: schemas.Similar) -> Response:
        """Find the most similar remembered moments, each with what followed."""
        model = self._fleet.model
        found = model.similar(as_state(model, self._state(query.state)), query.count, query.chunks)
        return answer([vars(each) for each in found], query)

    def _state(self, given: schemas.State) -> Trail:
        trail = trail_of(given, self._fleet.profile)
        self._fleet.check(trail, self._fleet.profile.history)
        return trail

    def _actions(self, given: Any, name: str) -> np.ndarray:
        profile = self._fleet.profile
        return checked_actions(numbers(given, name), profile.space, profile.action_block).numpy()

    def _goal(self, given: Any, kind: str = "latent") -> dict[str, Any]:
        if given is None:
            return {}
        goal, width = numbers(given, "goal"), self._fleet.profile.latent
        if kind == Rewarded.kind:
            require(goal.ndim == 1 and len(goal) > PLACES * (width + 1), "'goal' must be one reward, as /goal gave it.")
            return {"goal": (goal, 1)}
        width = PLACES * (width + 1) if kind == Grounded.kind else width
        require(
            goal.shape[-1:] == (width,) and goal.size, f"'goal' must have the shape (..., {width}), not {goal.shape}."
        )
        return {"goal": (goal, 1)}

    def _at(self, goal: np.ndarray | None) -> State | None:
        return None if goal is None else as_state(self._fleet.model, self._fleet.profile.at(goal))

    def _encoded(self, rows: Arrays) -> Arrays:
        return {"latents": self._fleet.encode(rows).latent}

    def _rolled(self, rows: Arrays) -> Arrays:
        model = self._fleet.model
        rollout = model.rollout(
            as_state(model, Trail(rows["latents"], rows["between"])), rows["actions"], self._at(rows.get("goal"))
        )
        tensors = {
            name: getattr(rollout, name).cpu().numpy() for name in ("latents", "epistemic", "aleatoric", "steps")
        }
        return {**tensors, "stop": rollout.stop, "ceiling": np.full(len(rollout.stop), rollout.ceiling)}

    def _planned(self, rows: Arrays) -> Arrays:
        task = {kind.kind: kind() for kind in (Grounded, Rewarded)}.get(rows["kind"][0])
        given = map(rows.get, ("committed", "previous", "whole", "last_action", "max_change"))
        decision = self._fleet.plan(Trail(rows["latents"], rows["between"]), rows["goal"], *given, task)
        return vars(decision) | {"version": np.full(len(decision.status), decision.version)}


def _as_rows(arrays: Mapping[str, tuple[np.ndarray, int]], limit: int, what: str) -> tuple[Arrays, tuple[int, ...]]:
    """Each array comes with the number of its axes that are no batch. Batch axes line up from the left."""
    batch: tuple[int, ...] = ()
    for name, (values, own) in arrays.items():
        leading = values.shape[: values.ndim - own]
        check_broadcast(torch.Size(batch), torch.Size(leading), name)
        batch = tuple(map(max, zip_longest(batch, leading, fillvalue=1)))
    at_most(count := math.prod(batch), limit, what)
    rows = {}
    for name, (values, own) in arrays.items():
        leading = values.shape[: values.ndim - own]
        row = values.shape[values.ndim - own :]
        if leading != batch:
            values = np.broadcast_to(values.reshape(*leading, *[1] * (len(batch) - len(leading)), *row), (*batch, *row))
        rows[name] = values.reshape(count, *row)
    return rows, batch


def _shaped(rows: Arrays, batch: tuple[int, ...]) -> Arrays:
    return {name: x[0] if name == "ceiling" else x.reshape((*batch, *x.shape[1:])) for name, x in rows.items()}
