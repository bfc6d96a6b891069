"""The model as a Gymnasium vector environment, in which the action prior can learn what a planner does."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from plannable.heads.distances import Reach
from plannable.heads.memory import Memory
from plannable.heads.prior import ActionPrior
from plannable.model.dynamics import State
from plannable.model.recipe import MAX_CHUNKS
from plannable.model.trainer import Losses, Objective, Trainer
from plannable.planning.penalties import as_guess
from plannable.planning.sampling import CEM
from plannable.planning.strategies import Planning, Strategy
from plannable.policy.local import LocalPolicy, limits_in
from plannable.runtime.errors import require, require_positive
from plannable.runtime.progress import Budget, Progress, silent
from plannable.world.rollouts import CONSTRAINT, GOAL, STOPS, UNCERTAIN, Predicate
from plannable.world.world_model import WorldModel


class ImaginedEnv(VectorEnv):
    """A step is a chunk of raw actions, from one remembered frame towards another.

    Reaching the goal pays 1 and terminates an episode, and so does breaking the constraint, for -1. A refusal
    truncates it where it stood, as do 16 chunks. `info["stop"]` says which. An episode restarts at its next step.
    """

    def __init__(self, model: WorldModel, num_envs: int, constraint: Predicate | None = None) -> None:
        require_positive(num_envs=num_envs)
        self.model, self.num_envs, self._constraint = model, num_envs, constraint
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        space = model.codec.space
        block = model.action_block
        latent = gym.spaces.Box(-np.inf, np.inf, (model.config.latent,))
        low, high = (np.tile(np.float32(bound), (block, 1)) for bound in (space.low, space.high))
        self.single_action_space = (
            gym.spaces.MultiDiscrete([space.choices] * block) if space.choices else gym.spaces.Box(low, high)
        )
        self.single_observation_space = gym.spaces.Dict(latent=latent, goal=latent)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """The options "state" and "goal", each a State of this many environments, set the first episodes."""
        super().reset(seed=seed)
        options = options or {}
        self.state = options.get("state") or self._remembered()
        self.goal = (options.get("goal") or self._remembered()).latent
        require(self.state.batch == self.goal.shape[:-1] == (self.num_envs,), f"Give {self.num_envs} states and goals.")
        require(
            self.state.latents.shape[1] == self.model.config.predictor.history, "Give each state its whole history."
        )
        self._ages = torch.zeros(self.num_envs, dtype=torch.long, device=self.goal.device)
        self._ended = self._ages.bool()
        return self._observation(), {}

    @torch.no_grad()
    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        model, chunks = self.model, self.model.chunks(actions)
        require(chunks.shape[:-1] == (self.num_envs, 1), f"A step takes actions of {self.action_space}.")
        trace = model.trace(self.state, chunks, observed=False)
        events = trace.events(model.reaches(model.begin(self.goal)), self._constraint)[:, 0]
        moved = model.advance(self.state, chunks[:, 0], trace.latents[:, 0])
        restarts, fresh = self._ended, self._remembered()
        self.state = _chosen(restarts, fresh, _chosen(events == UNCERTAIN, self.state, moved))
        self.goal = torch.where(restarts[:, None], self._remembered().latent, self.goal)
        events = events.masked_fill(restarts, 0)
        self._ages = (self._ages + 1).masked_fill(restarts, 0)
        terminated = (events == GOAL) | (events == CONSTRAINT)
        truncated = ~terminated & ((events == UNCERTAIN) | (self._ages == MAX_CHUNKS))
        self._ended = terminated | truncated
        rewards = (events == GOAL).float() - (events == CONSTRAINT).float()
        ended = self._ended.cpu().numpy()
        info = {"stop": np.where(ended, STOPS[events.cpu().numpy()], ""), "_stop": ended}
        return self._observation(), rewards.cpu().numpy(), terminated.cpu().numpy(), truncated.cpu().numpy(), info

    def _observation(self) -> dict[str, np.ndarray]:
        return {"goal": self.goal.cpu().numpy().copy(), "latent": self.state.summary.cpu().numpy().copy()}

    def _remembered(self) -> State:
        """Random frames, each with the history that it had."""
        memory, block = self.model.heads[Memory], self.model.action_block
        span = block * (self.model.config.predictor.history - 1)
        starts = memory.starts.cpu().numpy()
        room = np.maximum(np.diff(starts) - span, 0)
        episodes = self.np_random.choice(len(room), self.num_envs, p=room / room.sum())
        rows = torch.from_numpy(
            (starts[episodes] + self.np_random.integers(room[episodes]))[:, None] + np.arange(span + 1)
        )
        return State(
            memory.latents[memory.slots[rows[:, ::block]].long()].float(),
            self.model.codec.to_chunks(memory.actions[rows[:, :-1]]),
        )


def _chosen(condition: Tensor, first: State, second: State) -> State:
    return first.map(lambda ours, theirs: ours.where(condition[:, None, None], theirs), second)


TEACHER = Strategy(CEM(32, 2, 6, horizon=6, spread=0.3), proposals=32)  # it keeps near the data, where the model holds


class _Practice(Objective):
    def __init__(self, prior: ActionPrior, lessons: list[Tensor], batch: int) -> None:
        super().__init__()
        self.prior, self.lessons, self.batch = prior, lessons, batch

    def forward(self) -> Losses:
        rows = torch.randint(len(self.lessons[0]), (self.batch,), device=self.lessons[0].device)
        latents, goals, steps, motion, chunks = (x[rows] for x in self.lessons)
        allowed = steps * (1 + (Strategy.patience - 1) * torch.rand_like(steps))  # as a proposal may ask
        return {"likelihood": self.prior.loss(latents, goals, allowed, motion, chunks).mean()}


def practise(
    model: WorldModel,
    *,
    transitions: int = 12_000,
    steps: int = 2000,
    planner: Planning = TEACHER,
    seed: int = 0,
    progress: Progress = silent,
) -> WorldModel:
    """Make a copy whose action prior has learned what the planner does in imagination. Refused chunks teach nothing."""
    require_positive(transitions=transitions, steps=steps)
    env = ImaginedEnv(model, min(model.recipe.updating.practice_batch, transitions))
    teacher = LocalPolicy(model, planner=planner, cautious=False, seed=seed)
    lessons = []
    idle = np.zeros(env.num_envs, bool)
    rounds = -(-transitions // env.num_envs)
    env.reset(seed=seed)
    for done in range(rounds):
        state, goal = env.state, env.goal
        chunks = teacher.search(state, goal)[0][:, :1]
        *_, info = env.step(model.codec.to_raw(chunks))
        taught, idle = torch.from_numpy(~idle & (info["stop"] != "uncertain")), info["_stop"]
        needed = model.heads[Reach](state.summary, goal, state.change)
        limits = limits_in(model, state)
        last = limits[0] if limits else state.command(model.config.action_width)
        motion, chunks = model.heads[ActionPrior].motion_in(model, state, last), as_guess(model, chunks, limits)
        lessons.append([x[taught] for x in (state.summary, goal, needed, motion, chunks[:, 0])])
        progress("imagine", (done + 1) / rounds, f"{(done + 1) * env.num_envs} transitions")
    columns = [torch.cat(column) for column in zip(*lessons, strict=True)]
    require(len(columns[0]), "The model refused every imagined chunk. Run `plannable audit` on it.")
    prior = copy.deepcopy(model.heads[ActionPrior]).requires_grad_()
    with torch.random.fork_rng([]):
        objective = _Practice(prior, columns, model.recipe.updating.practice_batch)
        Trainer(objective, 2e-3, 0.01, seed).finish(Budget(steps), "practise", progress)
    return model.fork(model.heads.plus(prior.requires_grad_(False)))
