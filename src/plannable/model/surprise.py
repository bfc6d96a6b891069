"""How unlikely a transition is under the model, as minus the log₁₀ of the share of normal ones that miss by more."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

LEVELS = 33
DEEPEST = 2.0  # beyond this, held-out episodes are too few to count on, and the tail is extended
TAIL = 0.6  # of the slope before that point, since rare misses are larger than common ones suggest
MOST = 12.0


class Surprise(nn.Module):
    """Calibrated apart for each length of history, since fewer frames predict less well."""

    quantiles: Tensor  # of the log of a miss, at evenly spaced scores

    def __init__(self, history: int) -> None:
        super().__init__()
        self.spec = {"history": history}
        self.register_buffer("quantiles", torch.zeros(history, LEVELS))

    def calibrate(self, frames: int, misses: Float[Tensor, "n"]) -> None:
        shares = 1 - 10 ** -torch.linspace(0, DEEPEST, LEVELS, device=misses.device)
        self.quantiles[frames - 1 :] = misses.log().quantile(shares) + 1e-4 * torch.arange(LEVELS, device=misses.device)

    def forward(self, frames: int, misses: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
        table, logs = self.quantiles[frames - 1], misses.log()
        upper = torch.searchsorted(table, logs.contiguous()).clamp(1, LEVELS - 1)
        within = (upper - 1 + (logs - table[upper - 1]) / (table[upper] - table[upper - 1])) * DEEPEST / (LEVELS - 1)
        beyond = DEEPEST + (logs - table[-1]) * TAIL * (DEEPEST / 2) / (table[-1] - table[LEVELS // 2])
        return torch.where(logs > table[-1], beyond, within).nan_to_num(MOST).clamp(0, MOST)
