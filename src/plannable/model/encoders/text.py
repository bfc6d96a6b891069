"""Encode text with a frozen sentence encoder (Reimers and Gurevych, 2019), from the Hugging Face hub or a folder."""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

from plannable.data.corpus import Corpus
from plannable.data.episode import rows_to_text
from plannable.model.encoders.base import Shape
from plannable.model.encoders.sensors import VectorEncoder
from plannable.model.recipe import SENTENCE_ENCODER, Options, Recipe
from plannable.runtime.errors import PlannableError, optional_import


class TextEncoder(VectorEncoder):
    """The sentence encoder is fetched by its name rather than saved with the model."""

    name = "sentence"

    class Settings(Options):
        features: int = 128
        weights: str = SENTENCE_ENCODER
        width: int = 384  # of its embeddings

    @classmethod
    def configure(cls, settings: Settings, corpus: Corpus, modality: str, recipe: Recipe) -> tuple[Shape, Settings]:
        return corpus.observations[modality].row_shape, replace(settings, width=len(embedding(settings.weights, "")))

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__(shape, settings, settings.width, shared_scale=True)

    def prepare(self, raw: UInt8[Tensor, "n bytes"]) -> Float[Tensor, "n features"]:
        return torch.stack([embedding(self.settings.weights, x) for x in rows_to_text(raw.numpy()).tolist()]).half()


@functools.lru_cache(32_768)
@torch.no_grad()
def embedding(encoder: str, text: str) -> Float[Tensor, "width"]:
    """Take the mean of the tokens, at unit length. A recording repeats few texts, so each is computed once."""
    tokenizer, network = _loaded(encoder)
    with torch.autocast("cpu", enabled=False):
        tokens = network(**tokenizer(text, truncation=True, return_tensors="pt")).last_hidden_state[0]
    return F.normalize(tokens.mean(0), dim=0)


@functools.lru_cache(2)
def _loaded(encoder: str) -> tuple[Any, Any]:
    transformers = optional_import("transformers", "pretrained")
    transformers.logging.disable_progress_bar()
    try:
        with torch.random.fork_rng([]):
            network = transformers.AutoModel.from_pretrained(encoder, use_safetensors=True, trust_remote_code=False)
        return transformers.AutoTokenizer.from_pretrained(encoder, trust_remote_code=False), network.eval()
    except (OSError, ValueError) as error:
        raise PlannableError(f"The sentence encoder {encoder} did not load: {error!s:.200}") from None
