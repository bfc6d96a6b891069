"""What a perfect model would reach in TwoRoom: a planner's own search, on the true simulator and route length.

It reads the true state, as no agent does.
"""

import numpy as np
import torch
from torch import Tensor

from plannable.envs.simulator import Actions
from plannable.envs.tworoom import TwoRoom, route_length
from plannable.evaluation.runner import Act, Controller
from plannable.evaluation.suites import Runs, SimulatedRuns
from plannable.planning.mcts import MCTS
from plannable.planning.problem import Problem
from plannable.planning.sampling import SamplingPlanner
from plannable.planning.strategies import Planning, Strategy, make_strategy
from plannable.runtime.errors import PlannableError, require
from plannable.tasks.observation import AlongPlan
from plannable.world.world_model import WorldModel


def tworoom_oracle(planner: Planning, model: WorldModel, env: str) -> tuple[Controller, Strategy]:
    require(env == "tworoom", "Only tworoom has an oracle.")
    search, block, room = make_strategy(planner or "cem", model).search, model.action_block, TwoRoom()
    if not isinstance(search, SamplingPlanner | MCTS):
        raise PlannableError("The oracle needs cem, icem, mppi or mcts.")
    cost = AlongPlan(lambda states, goal: torch.from_numpy(route_length(states.numpy(), goal.numpy())))

    def start(runs: Runs) -> Act:
        assert isinstance(runs, SimulatedRuns)
        generator, bound, queue = torch.Generator().manual_seed(0), torch.ones(2), list[Tensor]()

        def dynamics(start: tuple[Tensor, ...], chunks: Tensor) -> Tensor:
            states, path = start[0].repeat_interleave(chunks.shape[1], 0).numpy(), []
            for actions in chunks.reshape(len(states), -1, 2).unbind(1):
                path.append(states := room.step(states, actions.numpy(), runs.rng))
            return torch.from_numpy(np.stack(path[block - 1 :: block], 1)).unflatten(0, chunks.shape[:2])

        def act(live: np.ndarray) -> Actions:
            if not queue:
                problem = Problem(
                    (torch.tensor(runs.states),), torch.tensor(runs.goals), dynamics, cost, -bound, bound, block
                )
                queue.extend(search.plan(problem, generator).actions[:, 0].unflatten(1, (block, 2)).unbind(1))
            return queue.pop(0).numpy()

        return act

    return start, Strategy(search)
