"""What the logged behaviour did next, given where it was and where it was some steps later.

It describes the data. Planners may draw proposals from it, but it chooses nothing. It is fitted in hindsight, as in
goal-conditioned supervised learning (Ghosh et al., 2021): any later frame was a goal that the actions reached.
"""

import copy
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from plannable.heads.base import Fitting, GoalObjective, Head, Trained
from plannable.model.latent_model import LatentModel
from plannable.model.layers import Latent, ResidualMLP, Waves
from plannable.model.table import LatentTable, draw
from plannable.model.trainer import Losses


class ActionPrior(Head):
    """A mixture density network (Bishop, 1994) gives Gaussians over the next normalised chunk."""

    name = "prior"

    class Settings(Trained):
        steps: float = 0.5
        later_steps: float = 1.5
        gpu_batch: int | None = 4096
        learning_rate: float = 2e-3
        weight_decay: float = 0.01
        width: int = 192
        depth: int = 2
        waves: int = 16  # Fourier features of the latent
        modes: int = 6
        least_spread: float = 0.1
        longest_gap: int = 100  # steps
        with_history: float = 0.6  # the share of examples that show their motion, if the model has a history
        observations: float = 4  # that a chunk counts as, since its actions are far from independent

    def __init__(
        self,
        settings: Settings,
        latent: int,
        chunk: int,
        width: int,
        depth: int,
        sees_motion: bool = False,
        waves: int = 0,
    ) -> None:
        super().__init__(
            settings, latent=latent, chunk=chunk, width=width, depth=depth, sees_motion=sees_motion, waves=waves
        )
        self.sees_motion, self.waves = sees_motion, Waves(latent, waves)
        self.hidden = ResidualMLP(
            self.waves.width + 2 * latent + 3 + sees_motion * (latent + 1),
            width,
            depth,
            settings.modes * (2 * chunk + 1),
        )

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self:
        head = cls(
            settings,
            model.config.latent,
            model.config.chunk,
            settings.width,
            settings.depth,
            table.history > 1,
            settings.waves,
        )
        head = copy.deepcopy(fitting.previous.get(cls) or head).requires_grad_()
        fitting.train(PriorObjective(head, table))
        return head

    def hot_layers(self) -> nn.Module:
        return self.hidden

    def motion(self, change: Latent) -> Float[Tensor, "*batch motion"]:
        """Give what it reads of the latent's `change` over the last chunk, which is NaN where that is not known.

        It is not told that chunk's actions, since it would learn to repeat them whatever the goal (Wen et al., 2020).
        """
        known = torch.cat([change.nan_to_num(0), change[..., :1].isfinite()], -1)
        return known if self.sees_motion else known[..., :0]

    def forward(
        self, latents: Latent, goals: Latent, steps: Float[Tensor, "*batch"], motion: Tensor
    ) -> tuple[Float[Tensor, "*batch modes"], Float[Tensor, "*batch modes chunk"], Float[Tensor, "*batch modes chunk"]]:
        """Give each mode's log weight, mean and deviation, for a goal that is `steps` away."""
        latents = latents.expand(*steps.shape, -1)
        goals = goals.expand(*steps.shape, -1)
        steps = steps.clamp(1, self.settings.longest_gap)
        time = torch.stack([steps / 25 - 2, steps.log() - 3, 5 / steps.clamp_min(2)], -1)
        outputs = self.hidden(
            torch.cat([self.waves(latents), goals, goals - latents, time, motion.expand(*steps.shape, -1)], -1)
        ).float()
        outputs = outputs.unflatten(-1, (self.settings.modes, -1))
        means, spreads = outputs[..., 1:].chunk(2, -1)
        return outputs[..., 0].log_softmax(-1), means, F.softplus(spreads) + self.settings.least_spread

    def negative_log_likelihood(
        self, latents: Tensor, goals: Tensor, steps: Tensor, motion: Tensor, chunks: Tensor
    ) -> Float[Tensor, "*batch"]:
        """It is given per dimension of the chunk, up to a constant."""
        weights, means, spreads = self(latents, goals, steps, motion)
        fits = -(((chunks[..., None, :] - means) / spreads).square() / 2 + spreads.log()).mean(-1)
        return -(weights + self.settings.observations * fits).logsumexp(-1) / self.settings.observations


class PriorObjective(GoalObjective):
    def __init__(self, head: ActionPrior, table: LatentTable) -> None:
        super().__init__(head, table)
        self.starts = table.acted_starts(1)

    def forward(self) -> Losses:
        table, rows = self.table, draw(self.starts, self.batch)
        room = (table.last[rows] - rows).clamp_max(self.settings.longest_gap) - table.block + 1
        gaps = table.block + (room * torch.rand_like(room, dtype=torch.float32) ** 1.5).long().minimum(room - 1)
        motion = self.head.motion(self.change(rows, self.settings.with_history))
        misfit = self.head.negative_log_likelihood(
            self.sources(rows), table.goals[rows + gaps], gaps.float(), motion, table.chunks(rows)
        )
        return {"likelihood": misfit.mean()}
