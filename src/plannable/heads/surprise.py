"""How unlikely a transition is under the model, as minus the log₁₀ of the share of normal ones that miss by more."""

from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.heads.base import Fitting, Head
from plannable.heads.noise import Noise
from plannable.model.latent_model import LatentModel
from plannable.model.recipe import Options
from plannable.model.table import LatentTable, affordable


class Surprise(Head):
    """It is calibrated apart for each length of history, since fewer frames predict less well."""

    name = "surprise"
    quantiles: Tensor  # of the log of a miss, at evenly spaced scores

    class Settings(Options):
        levels: int = 33
        deepest: float = 2.0  # Beyond this, held-out episodes are too few to count on, and the tail is extended.
        tail: float = 0.6  # of the slope before that point, since rare misses are larger than common ones suggest
        most: float = 12.0

    def __init__(self, settings: Settings, history: int) -> None:
        super().__init__(settings, history=history)
        self.register_buffer("quantiles", torch.zeros(history, settings.levels))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self:
        held, device = fitting.held, model.device
        head = cls(settings, held.history).to(device)
        shares = 1 - 10 ** -torch.linspace(0, settings.deepest, settings.levels, device=device)
        for frames in range(1, held.most_chunks(held.history) + 1):
            windows = held.windows(frames + 1, affordable(model, 8192)).split(1024)
            misses = torch.cat([fitting.heads[Noise].last_miss(model, held.state(rows)) for rows in windows])
            head.quantiles[frames - 1 :] = misses.log().quantile(shares) + 1e-4 * torch.arange(
                settings.levels, device=device
            )
        return head

    def forward(self, frames: int, misses: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
        levels, deepest, most = self.settings.levels, self.settings.deepest, self.settings.most
        table, logs = self.quantiles[frames - 1], misses.log()
        upper = torch.searchsorted(table, logs.contiguous()).clamp(1, levels - 1)
        within = (upper - 1 + (logs - table[upper - 1]) / (table[upper] - table[upper - 1])) * deepest / (levels - 1)
        beyond = deepest + (logs - table[-1]) * self.settings.tail * (deepest / 2) / (table[-1] - table[levels // 2])
        return torch.where(logs > table[-1], beyond, within).nan_to_num(most).clamp(0, most)
