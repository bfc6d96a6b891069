"""An agent with no goal, which goes where the model knows least."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plannable.data.observations import Observation
from plannable.data.schema import Schema
from plannable.data.transitions import Trail
from plannable.envs.simulator import Behaviour, Simulator
from plannable.heads.memory import Memory
from plannable.heads.uncertainty import Uncertainty
from plannable.planning.penalties import Imagined, pose
from plannable.planning.problem import Plans, within_reach
from plannable.planning.sampling import CEM, SamplingPlanner
from plannable.policy.interface import Decision
from plannable.policy.local import LocalPolicy, as_state
from plannable.policy.stepping import SteppedAgent
from plannable.tasks.observation import Costs, Latents
from plannable.world.world_model import WorldModel


class Explorer(SteppedAgent):
    """It seeks actions that were never tried in a state, and states that it has not itself seen since `reset`."""

    policy: LocalPolicy

    def __init__(self, model: WorldModel, planner: SamplingPlanner | None = None, *, seed: int = 0) -> None:
        super().__init__(LocalPolicy(model, seed=seed), None, False)
        self._schema = Schema()  # it means to leave the logged ranges, and to push against things
        self.model = model
        self.planner = planner or CEM(samples=48, iterations=2, elites=6, horizon=5, spread=1.5, hold=0.95)
        self.reset()

    def reset(self, goal: Any = None) -> None:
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
        problem = pose(policy.running, state, state.summary, _no_cost, limits, [self._familiarity], extra=self._tried)
        guess = None if self._plans is None else torch.cat([self._plans[:, 1:], self._plans[:, -1:]], 1)
        self._plans = plans = within_reach(
            self.planner.plan(problem, policy.generator, guess).actions[:, None], *limits
        )[:, 0]
        latest = state.summary[:, None], self.model.heads[Uncertainty].steps(plans[:, :1]).mean(-2)
        past = self._tried or [x[:, :0] for x in latest]
        self._tried = tuple(
            torch.cat(pair, 1)[:, -self.model.recipe.planning.explorer_memory :]
            for pair in zip(past, latest, strict=True)
        )
        return Decision(policy.to_commands(plans, self._limits, last), ["ok"] * len(last), 0, [False] * len(last))

    def _familiarity(self, imagined: Imagined) -> Costs:
        uncertainty, candidates, latents = self.model.heads[Uncertainty], imagined.candidates, imagined.latents
        before = imagined.state.path(latents)[:, :, :-1]
        actions = uncertainty.steps(candidates).mean(-2)
        untried = uncertainty.remembered_gaps(self.model.heads[Memory], before, actions)[..., 1]
        unvisited = torch.ones_like(untried)
        if own := imagined.extra:
            means = actions.flatten(1, 2)
            untried = untried.minimum(uncertainty.gaps(before.flatten(1, 2), means, *own)[..., 1].view_as(untried))
            unvisited = uncertainty.gaps(latents.flatten(1, 2), means, *own)[..., 0].view_as(untried)
            # From an unfamiliar state, where a chunk would lead is a guess. What was tried there is not.
            unvisited[self.model.unfamiliarity(imagined.state.summary) > 1] = 1
        weights = self.model.recipe.planning.explorer_discount ** torch.arange(
            candidates.shape[2], device=untried.device
        )
        return -((untried * unvisited + 1e-9).log() * weights).sum(-1)


def _no_cost(latents: Latents, goal: Tensor) -> Costs:
    return torch.zeros_like(latents[:, :, 0, 0])


def exploring(model: WorldModel, simulator: Simulator) -> Callable[[int, np.random.Generator], Behaviour]:
    """A logging policy for `collect`, which sees observations only."""
    size = simulator.size_for(model.config.modalities, model.config.action_width)

    def start(count: int, rng: np.random.Generator) -> Behaviour:
        explorer = Explorer(model, seed=int(rng.integers(2**31)))
        return lambda states: explorer.act(simulator.observe(states, size, rng))

    return start
