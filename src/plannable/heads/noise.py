"""Aleatoric uncertainty: a Gaussian around each prediction, with a low-rank plus diagonal covariance.

Latents lie on a thin manifold, and the low-rank part keeps sampled futures near it.
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from plannable.heads.base import Fitting, Head, Trained
from plannable.model.dynamics import State
from plannable.model.latent_model import LatentModel
from plannable.model.layers import Chunks, Latent, Waves, mlp
from plannable.model.recipe import Search
from plannable.model.table import LatentTable
from plannable.model.trainer import Losses, Objective


class Noise(Head):
    """It also predicts the step itself, under dropout, so that its masks have something to disagree on."""

    name = "noise"
    unit: Tensor  # the deviation that an output of 1 stands for

    class Settings(Trained):
        priority: float = 1.0
        batch: int = 512
        learning_rate: float = 4e-3
        transitions: int = 50_000
        hidden: int = 128
        waves: int = 16  # Fourier features of the latent
        rank: int = 4
        dropout: float = 0.1

    def __init__(self, settings: Settings, latent: int, chunk: int, stride: float = 1e9, waves: int = 0) -> None:
        """`stride` is how far a typical chunk moves the latent, per dimension."""
        super().__init__(settings, latent=latent, chunk=chunk, stride=stride, waves=waves)
        self.waves = Waves(latent, waves)
        self.body = mlp(self.waves.width + chunk, settings.hidden, settings.hidden).append(nn.SiLU())
        self.spread = nn.Linear(settings.hidden, (1 + settings.rank) * latent)
        self.change = nn.Linear(settings.hidden, latent)
        self.register_buffer("unit", torch.ones(()))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self:
        """It trains on the table, and is then scaled to the errors on held-out episodes."""
        transitions = table.acted.transitions(model, settings.transitions)
        stride = float(transitions[2].square().mean().sqrt()) + 1e-9
        head = cls(settings, model.config.latent, model.config.chunk, stride, settings.waves).to(model.device)
        fitting.train(NoiseObjective(head, transitions))

        def typical_miss(some: LatentTable) -> Tensor:
            """Take a median, since the rare large errors in unfamiliar states are epistemic rather than noise."""
            latents, chunks, _, residuals = some.transitions(model, 4096)
            return (residuals.square().mean(1) / head.variance(head(latents, chunks))).median() + 1e-12

        head.unit *= (typical_miss(fitting.held) / typical_miss(table.acted)).sqrt()
        return head

    def forward(self, latents: Latent, chunks: Float[Tensor, "*batch chunk"]) -> Float[Tensor, "*batch hidden"]:
        return self.body(torch.cat([self.waves(latents), chunks], -1))

    def covariance(self, features: Tensor) -> tuple[Latent, Float[Tensor, "*batch rank latent"]]:
        """Give the deviation of each dimension's own noise, and the factors that the dimensions share."""
        outputs = self.spread(features).float().unflatten(-1, (1 + self.settings.rank, -1))
        return self.unit * (outputs[..., 0, :].clamp(-6, 6) - 1).exp(), self.unit * outputs[..., 1:, :]

    def variance(self, features: Tensor) -> Float[Tensor, "*batch"]:
        """Give that of the next latent, per dimension."""
        own, factors = self.covariance(features)
        return (own.square() + factors.square().sum(-2)).mean(-1)

    def hazard(self, latents: Latent, chunks: Float[Tensor, "*batch chunk"], rules: Search) -> Float[Tensor, "*batch"]:
        """Count the chunks that it is worth going round so much noise. Where the outcome is nearly certain, it is 0."""
        return rules.aversion * (self.variance(self(latents, chunks)).sqrt() / self.shape["stride"] - rules.calm).relu()

    def sample(self, features: Tensor, normal: Float[Tensor, "*#batch latent+rank"]) -> Latent:
        own, factors = self.covariance(features)
        return own * normal[..., self.settings.rank :] + (factors * normal[..., : self.settings.rank, None]).sum(-2)

    def negative_log_likelihood(self, features: Tensor, residuals: Latent) -> Float[Tensor, "*batch"]:
        """It is exact up to a constant. It whitens one factor at a time, so it needs no matrix inverse."""
        own, factors = self.covariance(features)
        rest = torch.cat([factors, residuals[..., None, :]], -2) / own[..., None, :]
        log_scale = own.log().sum(-1)
        for _ in range(self.settings.rank):
            factor, rest = rest[..., :1, :], rest[..., 1:, :]
            gain = 1 + factor.square().sum(-1, keepdim=True)
            rest = rest - factor * (rest * factor).sum(-1, keepdim=True) / (gain + gain.sqrt())
            log_scale = log_scale + gain.log()[..., 0, 0] / 2
        return log_scale + rest.square().sum((-2, -1)) / 2

    def disagreement(self, features: Tensor) -> Float[Tensor, "*batch"]:
        """Give the predicted step's variance over all dropout masks (Gal and Ghahramani, 2016), in closed form."""
        dropout = self.settings.dropout
        return (features.square() * self.change.weight.square().mean(0)).sum(-1) * dropout / (1 - dropout)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Float[Tensor, "*shape latent+rank"]:
        return torch.randn(
            *shape, self.shape["latent"] + self.settings.rank, generator=generator, device=self.unit.device
        )

    def futures(
        self, model: LatentModel, state: State, chunks: Chunks, normal: Float[Tensor, "*#batch samples chunks draws"]
    ) -> Float[Tensor, "*batch samples chunks latent"]:
        """Sample trajectories, in which each chunk's noise is added before the next is predicted."""
        draws = iter(normal.unbind(-2))
        return model.predict(
            state.unsqueeze(max(1, chunks.ndim - 1 - len(state.batch))),
            chunks[..., None, :, :].expand(*chunks.shape[:-2], normal.shape[-3], -1, -1),
            lambda latent, chunk, predicted: predicted + self.sample(self(latent, chunk), next(draws)),
        )

    def last_miss(self, model: LatentModel, path: State) -> Float[Tensor, "*batch"]:
        """Divide a path's last error by the noise there. A floor keeps very quiet places from raising alarms."""
        variance = self.variance(self(path.latents[..., -2, :], path.actions[..., -1, :]))
        return model.last_error(path) / (variance + self.unit.square()) + 1e-12


class NoiseObjective(Objective):
    def __init__(self, head: Noise, transitions: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.head, self.data = head, transitions
        self.head.unit.fill_(self.data[3].square().mean().sqrt() + 1e-6)

    def forward(self) -> Losses:
        picks = torch.randint(len(self.data[0]), (self.head.settings.batch,), device=self.data[0].device)
        latents, chunks, changes, residuals = (x[picks] for x in self.data)
        features = self.head(latents, chunks)
        return {
            "likelihood": self.head.negative_log_likelihood(features, residuals).mean() / latents.shape[1],
            "change": F.mse_loss(self.head.change(F.dropout(features, self.head.settings.dropout)), changes),
        }
