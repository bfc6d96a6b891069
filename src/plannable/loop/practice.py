"""Teach the action prior what a planner does in imagination."""

import copy

import numpy as np
import torch
from torch import Tensor

from plannable.loop.imagination import ImaginedEnv
from plannable.model.prior import ActionPrior
from plannable.model.world_model import WorldModel
from plannable.planning.planners import PATIENCE, Planning, Strategy
from plannable.planning.sampling import CEM
from plannable.policy.local import LocalPolicy
from plannable.runtime.errors import require, require_positive
from plannable.runtime.progress import Progress, silent
from plannable.training.budget import Budget
from plannable.training.loop import Losses, Objective, Trainer

ENVIRONMENTS, BATCH = 512, 512
TEACHER = Strategy(CEM(32, 2, 6, horizon=6, spread=0.3), proposals=32)  # it keeps near the data, where the model holds


class _Practice(Objective):
    def __init__(self, prior: ActionPrior, lessons: list[Tensor]) -> None:
        super().__init__()
        self.prior, self.lessons = prior, lessons

    def forward(self) -> Losses:
        rows = torch.randint(len(self.lessons[0]), (BATCH,), device=self.lessons[0].device)
        latents, goals, steps, chunks = (x[rows] for x in self.lessons)
        allowed = steps * (1 + (PATIENCE - 1) * torch.rand_like(steps))  # as a proposal may ask
        return {"likelihood": self.prior.negative_log_likelihood(latents, goals, allowed, chunks).mean()}


def practise(
    model: WorldModel,
    *,
    transitions: int = 12_000,
    steps: int = 2000,
    planner: Planning = TEACHER,
    seed: int = 0,
    progress: Progress = silent,
) -> WorldModel:
    """A copy whose action prior has learned what the planner does in imagination. Refused chunks teach nothing."""
    require_positive(transitions=transitions, steps=steps)
    env = ImaginedEnv(model, min(ENVIRONMENTS, transitions))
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
        lessons.append([x[taught] for x in (state.latent, goal, model.part("reach")(state.latent, goal), chunks[:, 0])])
        progress("imagine", (done + 1) / rounds, f"{(done + 1) * env.num_envs} transitions")
    columns = [torch.cat(column) for column in zip(*lessons, strict=True)]
    require(len(columns[0]), "The model refused every imagined chunk. Run `plannable audit` on it.")
    practised = model.fork()
    prior = copy.deepcopy(model.part("prior")).requires_grad_()
    with torch.random.fork_rng([]):
        Trainer(_Practice(prior, columns), 2e-3, 0.01, seed).finish(Budget(steps), "practise", progress)
    practised.fitted["prior"] = prior.requires_grad_(False)
    return practised
