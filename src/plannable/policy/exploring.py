"""An agent with no goal, which goes where the model knows least."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plannable.data.observations import Observation
from plannable.data.schema import Schema
from plannable.data.transitions import Trail
from plannable.envs.simulator import Behaviour, Simulator
from plannable.model.state import join_time
from plannable.model.world_model import WorldModel
from plannable.planning.problem import Candidates, Costs, Latents, Plans, problem_of, within_reach
from plannable.planning.sampling import CEM, SamplingPlanner
from plannable.policy.interface import Decision
from plannable.policy.local import LocalPolicy, as_state
from plannable.policy.stepping import SteppedAgent

RECENT = 2048  # decisions of its own that it remembers
DISCOUNT = 0.7  # per chunk, since predictions in unknown territory soon mean little


class Explorer(SteppedAgent):
    """It seeks actions that were never tried in a state, and states that it has not itself seen since `reset`."""

    policy: LocalPolicy

    def __init__(self, model: WorldModel, planner: SamplingPlanner | None = None, *, seed: int = 0) -> None:
        super().__init__(LocalPolicy(model, seed=seed), None, False)
        self._schema = Schema()  # it means to leave the logged ranges, and to push against things
        self.model = model
        self.planner = planner or CEM(samples=48, iterations=2, elites=6, horizon=5, spread=1.5, hold=0.95)
        self.reset()

    def reset(self, goal: None = None) -> None:
        self.policy.reseed()
        self._batch = None
        self._plans: Plans | None = None
        self._tried: tuple[Tensor, ...] = ()  # latents and mean actions, each (problems, decisions, width)

    def act(self, observation: Observation, last_action: Any = None) -> np.ndarray:
        if self._batch is None:
            self._begin(self._profile.inputs.checked(observation)[1])
        return super().act(observation, last_action)

    def narrow(self, keep: np.ndarray) -> None:
        super().narrow(keep)
        self._tried = tuple(x[torch.from_numpy(keep)] for x in self._tried)
        self._plans = None if self._plans is None else self._plans[torch.from_numpy(keep)]

    @torch.no_grad()
    def _decide(self, trail: Trail) -> Decision:
        policy, state = self.policy, as_state(self.model, trail)
        last = policy.estimated(self._last, state)
        limits = policy.normalised(self._limits, last)
        problem = problem_of(
            policy.engine, state, state.latent, lambda z, goal: torch.zeros_like(z[:, :, 0, 0]), limits
        )
        problem = replace(problem, start=(*problem.start, *self._tried), penalty=self._familiarity)
        guess = None if self._plans is None else torch.cat([self._plans[:, 1:], self._plans[:, -1:]], 1)
        self._plans = plans = within_reach(
            self.planner.plan(problem, policy.generator, guess).actions[:, None], *limits
        )[:, 0]
        latest = state.latent[:, None], self.model.part("uncertainty").steps(plans[:, :1]).mean(-2)
        past = self._tried or [x[:, :0] for x in latest]
        self._tried = tuple(torch.cat(pair, 1)[:, -RECENT:] for pair in zip(past, latest, strict=True))
        return Decision(policy.to_commands(plans, self._limits, last), ["ok"] * len(last), 0, [False] * len(last))

    def _familiarity(self, start: tuple[Tensor, ...], candidates: Candidates, latents: Latents) -> Costs:
        uncertainty = self.model.part("uncertainty")
        before = join_time(start[0][:, None, -1:], latents[:, :, :-1])
        actions = uncertainty.steps(candidates).mean(-2)
        untried = uncertainty.remembered_gaps(self.model.part("memory"), before, actions)[..., 1]
        unvisited = torch.ones_like(untried)
        if own := start[len(start) - len(self._tried) :]:
            means = actions.flatten(1, 2)
            untried = untried.minimum(uncertainty.gaps(before.flatten(1, 2), means, *own)[..., 1].view_as(untried))
            unvisited = uncertainty.gaps(latents.flatten(1, 2), means, *own)[..., 0].view_as(untried)
            # From an unfamiliar state, where a chunk would lead is a guess. What was tried there is not.
            unvisited[self.model.unfamiliarity(start[0][:, -1]) > 1] = 1
        weights = DISCOUNT ** torch.arange(candidates.shape[2], device=untried.device)
        return -((untried * unvisited + 1e-9).log() * weights).sum(-1)


def exploring(model: WorldModel, simulator: Simulator) -> Callable[[int, np.random.Generator], Behaviour]:
    """A logging policy for `collect`, which sees observations only."""
    size = simulator.size_for(model.config.modalities, model.config.action_width)

    def start(count: int, rng: np.random.Generator) -> Behaviour:
        explorer = Explorer(model, seed=int(rng.integers(2**31)))
        return lambda states: explorer.act(simulator.observe(states, size, rng))

    return start
