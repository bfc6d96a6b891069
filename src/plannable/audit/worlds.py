"""What an audit can ask of an environment: where candidates really lead, and how often an agent succeeds."""

from functools import cached_property
from typing import Protocol

import gymnasium as gym
import numpy as np
import torch

from plannable.audit.pools import Pool, draw_candidates, problem_count
from plannable.envs.registry import is_built_in, make_simulator, short_name
from plannable.evaluation import replays, runner
from plannable.evaluation.statistics import Estimate, rate
from plannable.evaluation.suites import SUITES, Suite, make_suite
from plannable.policy.agent import Agent
from plannable.runtime.progress import silent
from plannable.world.world_model import WorldModel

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
        return rate(runner.run(self.tasks.first(GOALS), runner.observing(agent)).success)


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
