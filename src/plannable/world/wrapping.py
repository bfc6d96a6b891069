"""A user's own encoder and predictor, behind the interface of a world model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from plannable.data.corpus import Corpus, Data
from plannable.data.episode import rows_to_text
from plannable.heads.base import Heads
from plannable.model.dynamics import Perturb
from plannable.model.encoders.base import Encoder
from plannable.model.latent_model import ActionCodec
from plannable.model.recipe import MAX_HISTORY, ModelConfig, PredictorConfig
from plannable.runtime.errors import require
from plannable.world.world_model import WorldModel

Encode = Callable[[Any], Float[Tensor, "n latent"]]
"""From n observations as the dataset holds them, a tensor or for several modalities a dict of them, to latents."""
Predict = Callable[
    [Float[Tensor, "n frames latent"], Float[Tensor, "n frames block action"]], Float[Tensor, "n latent"]
]
"""From up to `history` latents, oldest first, and the raw actions that leave each, to the next latent."""


def wrap(
    encode: Encode, predict: Predict, data: Data, *, action_block: int = 5, history: int = 1, device: str = "cpu"
) -> WorldModel:
    """Make a model that can be audited. It takes its modalities and its actions' statistics from `data`."""
    require(0 < history <= MAX_HISTORY and action_block > 0, f"history is 1 to {MAX_HISTORY}, and action_block from 1.")
    corpus = Corpus.open(data)
    require(corpus.is_active.any(), "The data has no actions, and a predictor needs them.")
    audio, text = corpus.of_kind("audio"), corpus.of_kind("text")
    encoder = _Encoder(encode, list(corpus.observations), text)
    rows = corpus.starts[0] + np.arange(2)
    with torch.no_grad():
        example = encoder(*(torch.from_numpy(column.take(rows)).to(device) for column in corpus.observations.values()))
    modalities = {name: column.row_shape for name, column in corpus.observations.items()}
    config = ModelConfig(modalities, corpus.action_space.width, action_block, example.shape[1], audio=audio, text=text)
    config = replace(config, predictor=PredictorConfig(history))
    codec = ActionCodec.from_corpus(corpus, action_block)
    model = WorldModel(config, codec, encoder, _Predictor(predict, config, codec))
    model.schema, model.heads = corpus.schema, Heads(advice="A wrapped model plans with the cost 'latent' alone.")
    return model.to(device).eval()


class _Unchanged(Encoder):
    def prepare(self, raw: Tensor) -> Tensor:
        return raw.float() if raw.is_floating_point() else raw


class _Encoder(nn.Module):
    def __init__(self, encode: Encode, names: list[str], text: tuple[str, ...]) -> None:
        super().__init__()
        self.named: Mapping[str, Encoder] = {name: _Unchanged((), None) for name in names}
        self._call, self._text = (lambda given: encode(given)), text  # so that a module is not moved or saved with this

    def forward(self, *inputs: Tensor, present: Tensor | None = None) -> Float[Tensor, "n latent"]:
        named = zip(self.named, inputs, strict=True)
        given = {name: rows_to_text(x.cpu().numpy()).tolist() if name in self._text else x for name, x in named}
        latents = torch.as_tensor(self._call(given if len(given) > 1 else next(iter(given.values()))))
        require(
            latents.ndim == 2 and len(latents) == len(inputs[0]) and latents.isfinite().all(),
            f"For {len(inputs[0])} observations, encode must give finite (n, latent), not {tuple(latents.shape)}.",
        )
        return latents.float().to(inputs[0].device)


class _Predictor(nn.Module):
    position: Tensor  # which only tells the device

    def __init__(self, predict: Predict, config: ModelConfig, codec: ActionCodec) -> None:
        super().__init__()
        self.config = config.predictor
        self._codec = codec
        self._call = lambda *given: predict(*given)
        self.register_buffer("position", torch.empty(0))

    def rollout(self, latents: Tensor, actions: Tensor, perturb: Perturb | None = None) -> Tensor:
        batch, known, codec = actions.shape[:-2], latents.shape[-2], self._codec
        frames = list(latents.expand(*batch, -1, -1).reshape(-1, *latents.shape[-2:]).unbind(1))
        steps = actions.reshape(len(frames[0]), actions.shape[-2], codec.block, -1)
        raw = steps.argmax(-1, keepdim=True) if codec.space.choices else steps * codec.std + codec.mean
        for end in range(known, actions.shape[-2] + 1):
            start = max(0, end - self.config.history)
            predicted = torch.as_tensor(self._call(torch.stack(frames[start:end], 1), raw[:, start:end])).to(latents)
            require(
                predicted.shape == frames[-1].shape,
                f"predict must give the next latent, {tuple(frames[-1].shape)}, not {tuple(predicted.shape)}.",
            )
            if perturb:
                before, after = (x.view(*batch, -1) for x in (frames[-1], predicted))
                predicted = perturb(before, actions[..., end - 1, :], after).view_as(predicted)
            frames.append(predicted)
        return torch.stack(frames[known:], 1).view(*batch, -1, latents.shape[-1])
