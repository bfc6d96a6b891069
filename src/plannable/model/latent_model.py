"""The networks of a world model. They are tensor in, tensor out and check nothing, so hot loops can call them."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.actions import ActionCodec
from plannable.model.config import ModelConfig
from plannable.model.dynamics import Perturb, Predictor, State, join_time
from plannable.model.encoders.base import ObservationEncoder
from plannable.model.recipe import Recipe
from plannable.runtime.errors import PlannableError


class LatentModel(nn.Module):
    def __init__(
        self, config: ModelConfig, codec: ActionCodec | None, encoder: Any = None, predictor: Any = None
    ) -> None:
        """`encoder` and `predictor` are for `wrap`. Otherwise both are built from the configuration."""
        super().__init__()
        self.config, self.recipe, self.is_wrapped = config, Recipe.around(config), encoder is not None
        self.encoder: ObservationEncoder = encoder or ObservationEncoder(config)
        self.predictor: Predictor = predictor or Predictor(config.latent, config.chunk, config.predictor)
        self.action_codec = codec  # which an imported checkpoint lacks until `fit`

    @property
    def device(self) -> torch.device:
        return self.predictor.position.device

    @property
    def action_block(self) -> int:
        return self.config.action_block

    @property
    def has_heavy_encoder(self) -> bool:
        return any(encoder.is_heavy for encoder in self.encoder.named.values())

    @property
    def codec(self) -> ActionCodec:
        if self.action_codec is not None:
            return self.action_codec
        if self.config.predictor.null_action:
            raise PlannableError(
                "This model was trained on passive episodes alone, so it cannot take actions or plan. "
                "Train on them together with episodes that have actions."
            )
        raise PlannableError(
            "This imported checkpoint does not know how its actions were normalised, so it cannot take "
            "actions or plan. Run `plannable fit MODEL DATA` with the data that it was trained on."
        )

    def fingerprint(self) -> str:
        """Name the encoder's weights, and so the meaning of a latent."""
        digest = hashlib.sha256()
        for tensor in self.encoder.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    @torch.no_grad()
    def prepare(self, flat: Mapping[str, Tensor]) -> list[Tensor]:
        """Turn a checked observation into the encoder's inputs. A missing modality becomes an empty tensor."""
        return [
            (encoder.prepare(flat[name].cpu()) if name in flat else torch.empty(0)).to(self.device)
            for name, encoder in self.encoder.named.items()
        ]

    def begin(self, latent: Float[Tensor, "*batch latent"]) -> State:
        """Make the state of one frame with no history."""
        return State(latent[..., None, :], latent.new_zeros(*latent.shape[:-1], 0, self.config.chunk))

    def advance(self, state: State, chunk: Float[Tensor, "*batch chunk"], latent: Tensor | None = None) -> State:
        """Return the state after a chunk, which led to `latent` or else to its own prediction."""
        latent = self.predict(state, chunk[..., None, :])[..., 0, :] if latent is None else latent
        return state.after(chunk, latent, self.config.predictor.history)

    def predict(
        self, state: State, chunks: Float[Tensor, "*batch chunks chunk"], perturb: Perturb | None = None
    ) -> Float[Tensor, "*batch chunks latent"]:
        """Make the bare, differentiable prediction, with no limit and no refusal."""
        state = state.unsqueeze(max(0, chunks.ndim - state.latents.ndim))
        return self.predictor.rollout(state.latents, join_time(state.actions, chunks), perturb)

    def last_error(self, path: State) -> Float[Tensor, "*batch"]:
        """Measure the squared error over the last chunk of a path, whose earlier frames are its history."""
        predicted = self.predictor.rollout(path.latents[..., :-1, :], path.actions)[..., -1, :]
        return (predicted - path.latent).square().mean(-1)
