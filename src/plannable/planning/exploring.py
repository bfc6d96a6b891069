"""An agent with no goal, which goes where the model knows least."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from plannable.envs.simulator import Behaviour, Simulator
from plannable.model.state import State, join_time
from plannable.model.tuned import compile_between_products, tuned
from plannable.model.world_model import WorldModel
from plannable.planning.guard import check_networks
from plannable.planning.policy import ChunkedPolicy, Plans, problem_of
from plannable.planning.problem import Candidates, Costs, Latents
from plannable.planning.sampling import CEM, SamplingPlanner

RECENT = 2048  # decisions of its own that it remembers
DISCOUNT = 0.7  # per chunk, since predictions in unknown territory soon mean little


class Explorer(ChunkedPolicy):
    """It seeks actions that were never tried in a state, and states that it has not itself seen since `reset`."""

    def __init__(self, model: WorldModel, planner: SamplingPlanner | None = None, *, seed: int = 0) -> None:
        super().__init__(model, tuned(model), seed)
        check_networks(self._engine)
        compile_between_products(self._engine)
        self.planner = planner or CEM(samples=48, iterations=2, elites=6, horizon=5, spread=1.5, hold=0.95)
        self.reset()

    def reset(self) -> None:
        self._restart(None)
        self._tried: tuple[Tensor, ...] = ()  # latents and mean actions, each (problems, decisions, width)

    def narrow(self, keep: np.ndarray) -> None:
        super().narrow(keep)
        self._tried = tuple(x[torch.from_numpy(keep)] for x in self._tried)

    def _decide(self, state: State) -> Plans:
        problem = problem_of(
            self._engine, state, state.latent, lambda latents, goal: torch.zeros_like(latents[:, :, 0, 0])
        )
        problem = replace(problem, start=(*problem.start, *self._tried), penalty=self._familiarity)
        guess = None if self._plans is None else torch.cat([self._plans[:, 1:], self._plans[:, -1:]], 1)
        plans = self.planner.plan(problem, self._generator, guess).actions
        latest = state.latent[:, None], self.model.part("uncertainty").steps(plans[:, :1]).mean(-2)
        past = self._tried or [x[:, :0] for x in latest]
        self._tried = tuple(torch.cat(pair, 1)[:, -RECENT:] for pair in zip(past, latest, strict=True))
        return plans

    def _familiarity(self, start: tuple[Tensor, ...], candidates: Candidates, latents: Latents) -> Costs:
        uncertainty = self.model.part("uncertainty")
        before = join_time(start[0][:, None, -1:], latents[:, :, :-1])
        actions = uncertainty.steps(candidates).mean(-2)
        untried = uncertainty.remembered_gaps(self.model.part("memory"), before, actions)[..., 1]
        unvisited = torch.ones_like(untried)
        if own := start[2:]:
            means = actions.flatten(1, 2)
            untried = untried.minimum(uncertainty.gaps(before.flatten(1, 2), means, *own)[..., 1].view_as(untried))
            unvisited = uncertainty.gaps(latents.flatten(1, 2), means, *own)[..., 0].view_as(untried)
            # From an unfamiliar state, where a chunk would lead is a guess. What was tried there is not.
            unvisited[self.model.is_unfamiliar(start[0][:, -1])] = 1
        weights = DISCOUNT ** torch.arange(candidates.shape[2], device=untried.device)
        return -((untried * unvisited + 1e-9).log() * weights).sum(-1)


def exploring(model: WorldModel, simulator: Simulator) -> Callable[[int, np.random.Generator], Behaviour]:
    """A logging policy for `collect`, which sees observations only."""
    size = simulator.size_for(model.config.modalities, model.config.action_width)

    def start(count: int, rng: np.random.Generator) -> Behaviour:
        explorer = Explorer(model, seed=int(rng.integers(2**31)))
        return lambda states: explorer.act(simulator.observe(states, size, rng))

    return start
