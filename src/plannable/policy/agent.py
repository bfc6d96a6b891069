"""The agents of a model in this process: one that reaches goals, and one that goes where the model knows least."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plannable.data.observations import Observation
from plannable.data.schema import Schema
from plannable.data.transitions import Sink, Trail, Transitions
from plannable.envs.simulator import Behaviour, Simulator
from plannable.heads.memory import Memory
from plannable.heads.surprise import Surprise
from plannable.heads.uncertainty import Uncertainty
from plannable.planning.penalties import Imagined, as_commands, as_guess, pose
from plannable.planning.problem import Plans
from plannable.planning.sampling import CEM, SamplingPlanner
from plannable.planning.strategies import Planning
from plannable.policy.interface import Decision
from plannable.policy.local import LocalPolicy, as_state, estimated, normalised
from plannable.policy.stepping import SteppedAgent
from plannable.runtime.errors import require, required
from plannable.runtime.files import StrPath
from plannable.tasks.base import Task
from plannable.tasks.observation import Cost, Costs, Latents
from plannable.world.checkpoint import load
from plannable.world.world_model import WorldModel


class Agent(SteppedAgent):
    policy: LocalPolicy

    def __init__(
        self,
        model: WorldModel,
        cost: str | Cost | None = None,
        planner: Planning = None,
        *,
        ledger: Sink | None = None,
        keep_observations: bool = False,
        max_change: Any = None,
        rest: Any = None,
        **options: Any,
    ) -> None:
        """`ledger` is a ledger, a fleet or a client, which is told of every chunk. `options` are `LocalPolicy`'s.

        `max_change` lowers the logged limit on a command's change per step. `rest` is the relative or discrete action
        that holds still, by default zero or the choice under which the least moved in the data.
        """
        self._verifier = None if ledger is None else _Verifier(model, ledger)
        super().__init__(
            LocalPolicy(model, cost, planner, **options), self._verifier, keep_observations, max_change, rest
        )
        self.model, self.strategy = model, self.policy.strategy
        self.cost, self.cost_name = self.policy.cost, self.policy.cost_name

    @classmethod
    def load(
        cls,
        path: StrPath,
        cost: str | Cost | None = None,
        planner: Planning = None,
        *,
        device: str = "auto",
        **options: Any,
    ) -> "Agent":
        return cls(load(path, device), cost, planner, **options)

    @property
    def surprise(self) -> Any:
        """Of the last chunk that it reported: a number, or for a batch an array."""
        latest = self._verifier.latest if self._verifier else None
        return self._shaped(latest) if latest is not None and len(latest) == len(self._last) else latest

    @property
    def doubt(self) -> dict[str, Any]:
        """The OOD score of each modality by itself, in what the latest decision saw. Above 1, it is unfamiliar."""
        require(self._batch is not None and self._frames, "The agent has not decided yet.")
        return {name: self._shaped(x) for name, x in self.model.doubt(self._frames[0]).items()}

    @property
    def is_met(self) -> Any:
        """Whether the model finds the goal met at the latest decision: a boolean, or for a batch an array."""
        trail = required((self._batch is not None and self._history.trail) or None, "The agent has not decided yet.")
        summaries = as_state(self.model, trail).summary
        met = (self._task or self.policy.task).is_met(self.model, summaries, summaries.new_tensor(self._goal))
        return self._shaped(met.cpu().numpy())

    def reset(self, goal: Observation | Task) -> None:
        super().reset(goal)
        self.policy.reseed()
        if self._verifier:
            self._verifier.latest = None


class _Verifier:
    """Adds each transition's surprise on its way to the sink."""

    def __init__(self, model: WorldModel, sink: Sink) -> None:
        model.heads[Surprise]  # which raises now if the model lacks it
        self._model, self._sink = model, sink
        self.latest: np.ndarray | None = None

    def submit(self, transitions: Transitions) -> object:
        self.latest = self._model.surprise_of(as_state(self._model, transitions.trails)).cpu().numpy()
        return self._sink.submit(replace(transitions, surprise=self.latest))


class Explorer(SteppedAgent):
    """It seeks actions that were never tried in a state, and states that it has not itself seen since `reset`."""

    policy: LocalPolicy

    def __init__(self, model: WorldModel, planner: SamplingPlanner | None = None, *, seed: int = 0) -> None:
        super().__init__(LocalPolicy(model, seed=seed), None, False)
        self._profile = replace(self._profile, goal_radius=0.0)  # it has no goal,
        self._schema = Schema()  # and it means to leave the logged ranges, and to push against things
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
        last = estimated(self.model, self._last, state)
        limits = normalised(self.model, self._limits, last)
        problem = pose(policy.running, state, state.summary, _no_cost, limits, [self._familiarity], extra=self._tried)
        guess = None if self._plans is None else torch.cat([self._plans[:, 1:], self._plans[:, -1:]], 1)
        guess = None if guess is None else as_guess(self.model, guess, limits)
        found = self.planner.plan(problem, policy.generator, guess).actions
        self._plans = plans = as_commands(self.model, found[:, None], limits)[:, 0]
        latest = state.summary[:, None], self.model.heads[Uncertainty].steps(plans[:, :1]).mean(-2)
        past = self._tried or [x[:, :0] for x in latest]
        recent = self.model.recipe.planning.explorer_memory
        self._tried = tuple(torch.cat(pair, 1)[:, -recent:] for pair in zip(past, latest, strict=True))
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
    """Give a logging policy for `collect`, which sees observations only."""
    size = simulator.size_for(model.config.modalities, model.config.action_width)

    def start(count: int, rng: np.random.Generator) -> Behaviour:
        explorer = Explorer(model, seed=int(rng.integers(2**31)))
        return lambda states: explorer.act(simulator.observe(states, size, rng))

    return start
