"""The part of the world model that is tensor in, tensor out. It checks nothing, so hot loops can call it."""

import hashlib
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.config import ModelConfig
from plannable.model.encoders import Encoder
from plannable.model.noise import RANK
from plannable.model.predictor import Perturb, Predictor
from plannable.model.rollouts import Trace
from plannable.model.state import State, join_time
from plannable.runtime.errors import PlannableError


class LatentModel(nn.Module):
    def __init__(self, config: ModelConfig, encoder: Encoder, predictor: Predictor) -> None:
        super().__init__()
        self.config, self.encoder, self.predictor = config, encoder, predictor
        self.fitted = nn.ModuleDict()  # what `fit` derives from the frozen networks

    @property
    def device(self) -> torch.device:
        return self.predictor.position.device

    @property
    def ceiling(self) -> float:
        """The epistemic uncertainty above which the model refuses to predict."""
        return float(self.part("uncertainty").ceiling)

    def part(self, name: str) -> Any:
        if name not in self.fitted:
            is_wrapped = self.config.encoder == "custom"
            way_out = (
                "A wrapped model plans with the cost 'latent' alone."
                if is_wrapped
                else "Run `plannable fit MODEL DATA`."
            )
            raise PlannableError(f"This model has no fitted '{name}'. {way_out}")
        return self.fitted[name]

    def fingerprint(self) -> str:
        """Names the encoder's weights, and so the meaning of a latent."""
        digest = hashlib.sha256()
        for tensor in self.encoder.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    def predict(
        self, state: State, chunks: Float[Tensor, "*batch chunks chunk"], perturb: Perturb | None = None
    ) -> Float[Tensor, "*batch chunks latent"]:
        """The bare, differentiable prediction, with no limit and no refusal."""
        state = state.unsqueeze(max(0, chunks.ndim - state.latents.ndim))
        return self.predictor.rollout(state.latents, join_time(state.actions, chunks), perturb)

    def signals(self, state: State, chunks: Tensor, latents: Tensor) -> Float[Tensor, "*batch chunks signals"]:
        """Each sign of unfamiliarity in the prediction `latents`, before calibration."""
        return self.part("uncertainty").signals(self.part("memory"), self.part("noise"), _path(state, latents), chunks)

    def signal_ratios(self, state: State, chunks: Tensor, latents: Tensor) -> Float[Tensor, "*batch chunks signals"]:
        """Each signal over its limit. The first is that of the observed state."""
        return (self.signals(state, chunks, latents) / self.part("uncertainty").limits).nan_to_num(torch.inf)

    def doubt(
        self, state: State, chunks: Tensor, latents: Tensor, observed: bool = True
    ) -> Float[Tensor, "*batch chunks"]:
        """Epistemic uncertainty over its ceiling. A doubtful chunk taints those after it."""
        return self.signal_ratios(state, chunks, latents)[..., 0 if observed else 1 :].amax(-1).cummax(-1).values

    def unfamiliarity(self, latents: Float[Tensor, "*batch latent"]) -> Float[Tensor, "*batch"]:
        """How far encoded observations lie from the data. Above 1, every rollout from them is refused."""
        uncertainty = self.part("uncertainty")
        actions = latents.new_zeros(*latents.shape[:-1], self.config.action_width)
        return uncertainty.remembered_gaps(self.part("memory"), latents, actions)[..., 0] / uncertainty.ceiling

    def trace(self, state: State, chunks: Float[Tensor, "*batch chunks chunk"], observed: bool = True) -> Trace:
        """Predictions with both uncertainties. `observed` is false for a state that was itself predicted."""
        latents, noise = self.predict(state, chunks), self.part("noise")
        chunks = chunks.expand(*latents.shape[:-1], -1)
        before = _path(state, latents)[..., :-1, :]
        return Trace(
            before, latents, self.doubt(state, chunks, latents, observed), noise.variance(noise(before, chunks))
        )

    @torch.no_grad()
    def surprise_of(self, path: State) -> Float[Tensor, "*batch"]:
        """Of the last chunk of a path, whose earlier frames are its history."""
        return self.part("surprise")(path.actions.shape[-2], self.last_miss(path))

    def last_error(self, path: State) -> Float[Tensor, "*batch"]:
        predicted = self.predictor.rollout(path.latents[..., :-1, :], path.actions)[..., -1, :]
        return (predicted - path.latent).square().mean(-1)

    def last_miss(self, path: State) -> Float[Tensor, "*batch"]:
        """That error over the noise to be expected there. A floor keeps very quiet places from raising alarms."""
        noise = self.part("noise")
        variance = noise.variance(noise(path.latents[..., -2, :], path.actions[..., -1, :]))
        return self.last_error(path) / (variance + noise.unit.square()) + 1e-12

    def draw_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Float[Tensor, "*shape latent+rank"]:
        return torch.randn(*shape, self.config.latent + RANK, generator=generator, device=self.device)

    def futures(
        self,
        state: State,
        chunks: Float[Tensor, "*batch chunks chunk"],
        normal: Float[Tensor, "*#batch samples chunks latent+rank"],
    ) -> Float[Tensor, "*batch samples chunks latent"]:
        """Sampled trajectories: each chunk's noise is added before the next is predicted."""
        noise, draws = self.part("noise"), iter(normal.unbind(-2))
        return self.predict(
            state.unsqueeze(max(1, chunks.ndim + 1 - state.latents.ndim)),
            chunks[..., None, :, :].expand(*chunks.shape[:-2], normal.shape[-3], -1, -1),
            lambda latent, chunk, predicted: predicted + noise.sample(noise(latent, chunk), next(draws)),
        )


def _path(state: State, latents: Float[Tensor, "*batch chunks latent"]) -> Float[Tensor, "*batch chunks+1 latent"]:
    return join_time(state.unsqueeze(latents.ndim - state.latents.ndim).latents[..., -1:, :], latents)
