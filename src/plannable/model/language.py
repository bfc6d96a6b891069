"""Sentence embeddings from a frozen encoder of the Hugging Face hub, or of a folder."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from plannable.runtime.errors import PlannableError, optional_import


def embed_sentences(encoder: str, texts: Sequence[str]) -> Float[Tensor, "n width"]:
    return torch.stack([_embedding(encoder, text) for text in texts])


@functools.lru_cache(4096)
@torch.no_grad()
def _embedding(encoder: str, text: str) -> Float[Tensor, "width"]:
    """The mean of the tokens, at unit length. A recording repeats few texts, so each is computed once."""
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
