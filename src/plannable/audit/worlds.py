"""Pools of candidates with where each really leads, and what else an audit can ask of an environment."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import gymnasium as gym
import numpy as np
import torch
from jaxtyping import Float
from scipy.stats import rankdata
from torch import Tensor

from plannable.envs.collection import is_built_in, make_simulator, short_name
from plannable.evaluation import replays, runner
from plannable.evaluation.runner import Estimate, rate
from plannable.evaluation.suites import SUITES, Suite, make_suite
from plannable.heads.memory import assign
from plannable.heads.routes import Routes
from plannable.model.dynamics import State
from plannable.model.table import LatentTable, affordable
from plannable.planning.penalties import as_commands, search_bounds
from plannable.planning.problem import Candidates, one_hot_of
from plannable.planning.sampling import CEM
from plannable.planning.strategies import make_strategy, propose
from plannable.policy.agent import Agent
from plannable.policy.local import limits_in
from plannable.runtime.progress import silent
from plannable.tasks.observation import Cost, Latents
from plannable.world.world_model import WorldModel

PROBLEMS, CANDIDATES, LOGGED_CANDIDATES = 64, 96, 48
LOGGED_CHUNKS = 3
COARSE = Routes.Settings(landmarks=512, frames_each=20)


@dataclass(frozen=True)
class Pool:
    start: Float[Tensor, "problems latent"]
    goal: Float[Tensor, "problems latent"]
    predicted: Latents
    truth: Float[np.ndarray, "problems samples"]  # the true distance from where each candidate ends to the goal
    unit: str

    def scores(self, cost: Cost) -> Float[np.ndarray, "problems samples"]:
        return cost(self.predicted, self.goal).nan_to_num(torch.inf).cpu().numpy()

    def judge(self, cost: Cost) -> dict[str, float]:
        """`gain` is 1 for choosing the truly best candidate, and 0 for choosing at random."""
        scores, problems = self.scores(cost), np.arange(len(self.truth))
        ranks, true_ranks = (rankdata(x, axis=1) - (x.shape[1] + 1) / 2 for x in (scores, self.truth))
        spearman = (ranks * true_ranks).sum(1) / (
            np.linalg.norm(ranks, axis=1) * np.linalg.norm(true_ranks, axis=1) + 1e-9
        )
        chosen = self.truth[problems, scores.argmin(1)]
        best = self.truth.min(1)
        typical = self.truth.mean(1)
        return {
            "spearman": float(spearman.mean()),
            "best_percentile": float(50 + 100 * ranks[problems, self.truth.argmin(1)].mean() / scores.shape[1]),
            "chosen_distance": float(chosen.mean()),
            "gain": float((typical - chosen).sum() / ((typical - best).sum() + 1e-9)),
        }


def problem_count(model: WorldModel) -> int:
    return affordable(model, PROBLEMS)


def draw_candidates(model: WorldModel, state: State, goal: Tensor, seed: int) -> Candidates:
    """Give what the model's default planner starts from: the prior's proposals, or its first samples."""
    strategy = make_strategy(None, model)
    generator = torch.Generator(model.device).manual_seed(seed)
    limits = limits_in(model, state)
    if strategy.proposals:
        drawn = propose(model, state, goal, replace(strategy, proposals=CANDIDATES), generator, limits)[0]
    else:
        low, high = search_bounds(model)
        shape = (len(goal), CANDIDATES, strategy.horizon, model.action_block, len(low))
        noise = CEM().colour(torch.randn(shape, generator=generator, device=model.device))
        drawn = one_hot_of(noise) if model.codec.space.choices else noise.clamp(low, high).flatten(-2)
    return as_commands(model, drawn, limits)


def logged_pool(model: WorldModel, train: LatentTable, held: LatentTable) -> Pool | None:
    """With no simulator, the candidates are logged futures that begin near one another.

    The truth is the shortest way to the goal over logged transitions, between states if they are logged.
    """
    chunks = min(train.most_chunks(LOGGED_CHUNKS), held.most_chunks(LOGGED_CHUNKS))
    block = model.action_block
    known, fresh = (table.latents if table.states is None else table.states for table in (train, held))
    known, fresh = (x / known.std(0).clamp_min(1e-3 * float(known.std(0).max()) + 1e-12) for x in (known, fresh))
    before, after = known[train.windows(2, 40_000)].unbind(1)
    routes = Routes.build(COARSE, before, after, known.shape[1], block, lambda a, b: a.new_full((len(a),), block))
    cells, fresh_cells = assign(known, routes.landmarks), assign(fresh, routes.landmarks)
    origins = held.windows(1, 8 * problem_count(model))[:, 0]
    starts = train.starts(chunks)[::block]
    if len(starts) < LOGGED_CANDIDATES:
        return None
    rows = starts[torch.cdist(fresh[origins], known[starts]).topk(LOGGED_CANDIDATES, largest=False).indices]
    goals = origins.roll(1)
    steps = np.stack([routes.towards(goal)[0] for goal in fresh_cells[goals].tolist()])
    truth = torch.from_numpy(steps).to(cells.device).gather(1, cells[rows + chunks * block])
    is_reachable = truth.isfinite()
    usable = (is_reachable.float().mean(1) > 0.75).nonzero()[: problem_count(model), 0]
    if len(usable) < 4:
        return None
    truth = truth.where(is_reachable, truth[is_reachable].max() + block)[usable]
    windows = train.window(rows[usable], chunks)
    state = model.begin(train.latents[windows[..., 0]])
    predicted = model.predict(state, train.chunks(windows))
    return Pool(held.latents[origins[usable]], held.latents[goals[usable]], predicted, truth.cpu().numpy(), "steps")


GOALS = 32  # of a closed loop
REPLAYED_GOALS = 12


class World(Protocol):
    suite_name: str

    def pool(self) -> Pool: ...

    def success(self, agent: Agent) -> Estimate: ...


def make_world(model: WorldModel, env: str | gym.Env, suite: str | None, seed: int) -> World:
    if isinstance(env, str) and is_built_in(env):
        return Simulated(model, env, suite or next(iter(SUITES.get(short_name(env), ["go50"]))), seed)
    return Replayed(model, env, suite or "go25", seed)


class Simulated:
    def __init__(self, model: WorldModel, env: str, suite: str, seed: int, tasks: Suite | None = None) -> None:
        self.model = model
        self.suite_name = suite
        self.seed = seed
        self.simulator = make_simulator(env)
        self.size = self.simulator.size_for(model.config.modalities, model.config.action_width)
        self.tasks = tasks or make_suite(env, suite, seed, problem_count(model))

    def pool(self) -> Pool:
        model, simulator, rng = self.model, self.simulator, np.random.default_rng(self.seed)
        state, goal = (
            model.encode(simulator.observe(x, self.size, rng)) for x in (self.tasks.starts, self.tasks.goals)
        )
        candidates = draw_candidates(model, state, goal.latent, self.seed)
        truth = []
        for start, target, plans in zip(
            self.tasks.starts, self.tasks.goals, model.codec.to_raw(candidates), strict=True
        ):
            states = np.repeat(start[None], len(plans), 0)
            for actions in plans.cpu().numpy().transpose(1, 0, 2):
                states = simulator.step(states, actions, rng)
            truth.append(simulator.distance(states, np.broadcast_to(target, states.shape)))
        predicted = model.predict(state, candidates)
        return Pool(state.latent, goal.latent, predicted, np.array(truth), simulator.distance_unit)

    def success(self, agent: Agent) -> Estimate:
        return rate(runner.run(self.tasks[:GOALS], runner.observing(agent)).success)


class Replayed:
    def __init__(self, model: WorldModel, env: str | gym.Env, suite: str, seed: int) -> None:
        self.model, self.env, self.suite_name, self.seed = model, env, suite, seed

    @cached_property
    def replays(self) -> replays.Replays:
        return replays.replays_for(self.model, self.env, self.suite_name, REPLAYED_GOALS, self.seed, silent)

    def pool(self) -> Pool:
        """Each problem begins with as many idle chunks as fill the model's history."""
        model, env, block = self.model, self.replays.judge.env, self.model.action_block
        idle = np.tile(runner.neutral_action(env.action_space), (block, 1)).astype(np.float32)
        seeds = self.replays.starts[:, 0].tolist()
        waits = model.config.predictor.history - 1
        states = []
        for seed in seeds:
            env.reset(seed)
            state = model.encode(env.observation())
            for _ in range(waits):
                env.follow(idle)
                state = model.observe(state, idle, env.observation())
            states.append(state)
        state = states[0].map(lambda *each: torch.stack(each), *states[1:])
        goal = torch.stack([model.encode(goal).latent for goal in self.replays.observations])
        candidates = draw_candidates(model, state, goal, self.seed)[:, :32]
        truth = np.empty(candidates.shape[:2])
        for problem, sample in np.ndindex(truth.shape):
            env.reset(seeds[problem])
            plan = model.codec.to_raw(candidates[problem, sample]).cpu().numpy()
            env.follow(np.concatenate([np.tile(idle, (waits, 1)), plan]))
            truth[problem, sample] = self.replays.judge.distance(self.replays.targets[problem])
        return Pool(state.latent, goal, model.predict(state, candidates), truth, "goal radii")

    def success(self, agent: Agent) -> Estimate:
        return rate(runner.run(self.replays, runner.observing(agent)).success)
