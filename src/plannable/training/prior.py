"""Fit the action prior in hindsight: any later frame of an episode was a goal that its actions reached."""

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.model.prior import LONGEST_GAP, ActionPrior
from plannable.training.costs import HeadObjective
from plannable.training.loop import Losses
from plannable.training.table import LatentTable, draw


class PriorObjective(HeadObjective):
    def __init__(
        self, prior: ActionPrior, table: LatentTable, imagined: Float[Tensor, "rows latent"], batch: int
    ) -> None:
        super().__init__(table, imagined, batch)
        self.prior, self.starts = prior, table.acted_starts(1)

    def forward(self) -> Losses:
        table, rows = self.table, draw(self.starts, self.batch)
        room = (table.last[rows] - rows).clamp_max(LONGEST_GAP) - table.block + 1
        gaps = table.block + (room * torch.rand_like(room, dtype=torch.float32) ** 1.5).long().minimum(room - 1)
        misfit = self.prior.negative_log_likelihood(
            self.sources(rows), table.goals[rows + gaps], gaps.float(), table.chunks(rows)
        )
        return {"likelihood": misfit.mean()}
