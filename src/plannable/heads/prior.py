"""What the logged behaviour did next, given where it was and where it was some steps later.

It describes the data. Planners may draw proposals from it, but it chooses nothing. It is fitted in hindsight, as in
goal-conditioned supervised learning (Ghosh et al., 2021): any later frame was a goal that the actions reached.
"""

import copy
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from plannable.heads.base import Fitting, Head, ShiftedObjective, Trained
from plannable.model.dynamics import State
from plannable.model.latent_model import LatentModel
from plannable.model.layers import Latent, ResidualMLP, Waves
from plannable.model.table import LatentTable


class ActionPrior(Head):
    """A mixture density network (Bishop, 1994) gives Gaussians over the next normalised chunk.

    Absolute targets are given as changes from the last command.
    """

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
        commands: int = 0,
    ) -> None:
        super().__init__(
            settings,
            latent=latent,
            chunk=chunk,
            width=width,
            depth=depth,
            sees_motion=sees_motion,
            waves=waves,
            commands=commands,
        )
        self.sees_motion, self.waves = sees_motion, Waves(latent, waves)
        self.hidden = ResidualMLP(
            self.waves.width + 2 * latent + 3 + sees_motion * (latent + 1) + commands,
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
            2 * model.config.action_width * model.codec.has_targets,
        )
        head = copy.deepcopy(fitting.previous.get(cls) or head).requires_grad_()
        fitting.train(objective := PriorObjective(head, model, table, fitting.held))
        head.figures = {"prior_shift": float(objective.shift)}
        return head

    def hot_layers(self) -> nn.Module:
        return self.hidden

    def motion(self, model: LatentModel, latents: Latent, change: Latent, last: Tensor, before: Tensor) -> Tensor:
        """Give what it reads of how the robot moves now. That which is not known is NaN.

        `change` is the latent's over the last chunk. `last` is the normalised command in force, and `before` the one
        before it. Only those of targets are read, since a network that is told of other actions learns to repeat them
        whatever the goal (Wen et al., 2020).
        """
        parts = [change.nan_to_num(0), change[..., :1].isfinite()] if self.sees_motion else [change[..., :0]]
        if self.shape["commands"]:
            last, is_target = last.expand(*change.shape[:-1], -1), model.codec.step > 0
            leads = model.predictor.leads(latents, last.tile(model.action_block))[..., : last.shape[-1]]
            speeds = ((last - before) / model.codec.step).nan_to_num(0, 0, 0)
            parts += [is_target * x.clamp(-5, 5) for x in (leads, speeds)]
        return torch.cat(parts, -1)

    def motion_in(self, model: LatentModel, state: State, last: Tensor) -> Tensor:
        return self.motion(model, state.summary, state.change, last, state.command(model.config.action_width, 2))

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
        self, latents: Tensor, goals: Tensor, steps: Tensor, motion: Tensor, chunks: Tensor, excess: bool = False
    ) -> Float[Tensor, "*batch"]:
        """It is per dimension of the chunk, and up to a constant. `excess` takes off that of the likeliest mode."""
        weights, means, spreads = self(latents, goals, steps, motion)
        count = self.settings.observations
        peaks = weights - count * spreads.log().mean(-1)
        fits = (peaks - count / 2 * ((chunks[..., None, :] - means) / spreads).square().mean(-1)).logsumexp(-1)
        if excess:
            return (peaks.take_along_dim(weights.argmax(-1, keepdim=True), -1)[..., 0] - fits).relu() / count
        return -fits / count


class PriorObjective(ShiftedObjective):
    name = "likelihood"

    def __init__(
        self, head: ActionPrior, model: LatentModel, table: LatentTable, held: LatentTable | None = None
    ) -> None:
        super().__init__(head, table, held)
        self.motion = partial(head.motion, model)

    def starts_in(self, table: LatentTable) -> Int[Tensor, "n"]:
        return table.acted_starts(1)

    def misfits(self, table: LatentTable, rows: Int[Tensor, "n"], offsets: Tensor) -> Float[Tensor, "n"]:
        room = (table.last[rows] - rows).clamp_max(self.settings.longest_gap) - table.block + 1
        gaps = table.block + (room * torch.rand_like(room, dtype=torch.float32) ** 1.5).long().minimum(room - 1)
        latents, change = self.sources(rows, table), table.change(rows, self.settings.with_history)
        last, before = (table.command(rows, back) for back in (1, 2))
        motion = self.motion(latents, change, last, before.where(change[:, :1].isfinite(), torch.nan))
        chunks = table.codec.to_changes(table.chunks(rows)[:, None], last)[:, 0]
        goals = table.goals[rows + gaps] + offsets
        return self.head.negative_log_likelihood(latents + offsets, goals, gaps.float(), motion, chunks)
