"""The routes that ground a task, after which /plan takes it. The server keeps nothing of it."""

import math
import threading

import numpy as np
from fastapi import APIRouter, Depends, Request, Response

from plannable.fleet.fleet import Fleet
from plannable.runtime.errors import require
from plannable.service import schemas
from plannable.service.access import Limits, at_most, overloaded
from plannable.service.converting import answer, decoded, numbers
from plannable.service.learning import may_update
from plannable.tasks.goals import Examples, Grounded, LabelledReward, Reward, Sentence, Values


class Goals:
    def __init__(self, fleet: Fleet, limits: Limits) -> None:
        self._fleet, self._limits, self._busy, self.router = fleet, limits, threading.Lock(), APIRouter()
        self.router.post("/goal", response_model=schemas.GoalAnswer)(self.goal)
        self.router.post("/logbook", dependencies=[Depends(may_update)])(self.logbook)

    def goal(self, query: schemas.Goal, request: Request) -> Response:
        """Ground examples, values, a sentence or a reward. A reward of your own takes seconds, and a token that may
        update.
        """
        task = self._task(query)
        if isinstance(task, LabelledReward):
            may_update(request)
        if not self._busy.acquire(timeout=self._limits.wait_seconds):
            raise overloaded()
        try:
            return answer({"kind": task.kind, "goal": self._fleet.ground(task)}, query)
        finally:
            self._busy.release()

    def logbook(self, query: schemas.Logbook) -> Response:
        """Give the sample of the training data that a reward function labels, by column."""
        columns, room = self._fleet.versions.current.policy.grounding.logbook(query.of), self._limits.body_bytes
        count = min(*map(len, columns.values()), room // sum(x[:1].nbytes for x in columns.values()) + 1)
        return answer({name: rows[:count] for name, rows in columns.items()}, schemas.Query(packed=True))

    def _task(self, query: schemas.Goal) -> Grounded:
        inputs, limits = self._fleet.profile.inputs, self._limits
        kinds = [x is not None for x in (query.examples, query.values, query.sentence, query.reward)]
        require(
            sum(kinds) == 1 and (query.observation is None or query.values),
            "Give one of examples, values, sentence and reward. An observation goes only with values.",
        )
        if query.sentence is not None:
            at_most(np.size(query.sentence), limits.plans, "sentences")
            return Sentence(query.sentence)
        if query.reward is not None:
            return Reward() if isinstance(query.reward, str) else LabelledReward(numbers(query.reward, "reward", float))
        given = query.observation if query.values is not None else query.examples
        seen = {} if given is None else decoded([given], inputs, limits)[0]
        batch = inputs.checked(seen)[1] if given is not None else ()
        at_most(math.prod(batch), limits.batch, "observations")
        if query.values is None:
            at_most(math.prod(batch[:-1]), limits.plans, "goals")
            return Examples(seen)
        wanted = {name: numbers(x, name, float, may_lack=True) for name, x in query.values.items()}
        at_most(math.prod(batch), limits.plans, "goals")
        at_most(max((x.size for x in wanted.values()), default=0), 1024 * limits.plans, "values")
        at_most(max((x.size for x in wanted.values() if x.ndim == 1), default=0), 4096, "values in a row")
        task = Values(seen | wanted)
        at_most(max((x[..., 0].size for x in task.split(inputs)[0].values()), default=0), limits.plans, "goals")
        return task
