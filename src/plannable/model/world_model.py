"""The world model as users see it: raw observations and raw actions in, latents out."""

import hashlib
from dataclasses import asdict
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.actions import ActionCodec
from plannable.model.config import MAX_CHUNKS, ModelConfig
from plannable.model.encoders import Encoder
from plannable.model.inputs import Observation, check_broadcast, checked_actions, checked_observation
from plannable.model.predictor import Perturb, Predictor
from plannable.model.rollouts import Rollout
from plannable.model.state import State, join_time
from plannable.runtime.errors import require


class WorldModel(nn.Module):
    def __init__(self, config: ModelConfig, codec: ActionCodec | None) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.predictor = Predictor(config.latent, config.action_block * config.action_width, config.predictor)
        self.action_codec = codec  # which an imported checkpoint lacks until `fit`
        self.fitted = nn.ModuleDict()  # what `fit` derives from the frozen networks
        self.record: dict[str, Any] = {}  # where the weights come from

    @property
    def action_block(self) -> int:
        return self.config.action_block

    @property
    def device(self) -> torch.device:
        return self.predictor.position.device

    @property
    def codec(self) -> ActionCodec:
        require(
            self.action_codec is not None,
            "This imported checkpoint does not know how its actions were normalised, so it cannot take "
            "actions or plan. Run `plannable fit MODEL DATA` with the data that it was trained on.",
        )
        assert self.action_codec is not None
        return self.action_codec

    def part(self, name: str) -> Any:
        require(name in self.fitted, f"This model has no fitted '{name}'. Run `plannable fit MODEL DATA`.")
        return self.fitted[name]

    @torch.no_grad()
    def prepare(self, observation: Observation) -> tuple[list[Tensor], torch.Size]:
        """The encoder's inputs, and the observation's batch shape."""
        flat, batch = checked_observation(observation, self.config.modalities)
        return [branch.prepare(flat[n].cpu()).to(self.device) for n, branch in self.encoder.named.items()], batch

    @torch.no_grad()
    def encode(self, observation: Observation) -> State:
        prepared, batch = self.prepare(observation)
        blocks = zip(*(x.split(256) for x in prepared), strict=True)
        latents = torch.cat([self.encoder(*block) for block in blocks]).reshape(*batch, 1, -1)
        return State(latents, latents.new_zeros(*batch, 0, self.action_block * self.config.action_width))

    def observe(self, state: State, actions: Any, observation: Observation) -> State:
        """The state after one chunk of raw `actions` has led to `observation`."""
        chunks, seen = self.chunks(actions), self.encode(observation)
        require(chunks.shape[-2] == 1, f"observe takes one chunk of {self.action_block} actions at a time.")
        require(
            seen.batch == state.batch and chunks.shape[:-2] in (state.batch, ()),
            f"The state has the batch shape {tuple(state.batch)}, and so must the actions and the observation.",
        )
        return state.after(chunks[..., 0, :], seen.latent, self.config.predictor.history)

    def chunks(self, actions: Any) -> Float[Tensor, "*batch chunks chunk"]:
        """Raw actions as the predictor takes them."""
        return self.codec.to_chunks(checked_actions(actions, self.codec.space, self.action_block).to(self.device))

    def predict(
        self, state: State, chunks: Float[Tensor, "*batch chunks chunk"], perturb: Perturb | None = None
    ) -> Float[Tensor, "*batch chunks latent"]:
        """The bare, differentiable prediction, with no limit and no refusal."""
        state = state.unsqueeze(max(0, chunks.ndim - state.latents.ndim))
        return self.predictor.rollout(state.latents, join_time(state.actions, chunks), perturb)

    @torch.no_grad()
    def rollout(self, state: State, actions: Any) -> Rollout:
        chunks = self.chunks(actions)
        check_broadcast(state.batch, chunks.shape[:-2], "actions")
        return Rollout(self.predict(state, chunks[..., :MAX_CHUNKS, :]))

    def fingerprint(self) -> str:
        """Names the encoder's weights, and so the meaning of a latent."""
        digest = hashlib.sha256()
        for tensor in self.encoder.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "model",
            "parameters": sum(p.numel() for net in (self.encoder, self.predictor) for p in net.parameters()),
            "fingerprint": self.fingerprint(),
            "config": asdict(self.config),
            "fitted": list(self.fitted),
            **{key: value for key, value in self.record.items() if key not in ("curve", "train_keys")},
        }
