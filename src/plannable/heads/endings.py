"""Where the episodes ended that had a task, by its sentence."""

from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.heads.base import Fitting, Head
from plannable.model.latent_model import LatentModel
from plannable.model.recipe import SENTENCE_ENCODER, Options
from plannable.model.table import LatentTable


class Endings(Head):
    name, needs_actions = "endings", False
    latents: Tensor
    owners: Tensor  # each latent's sentence

    class Settings(Options):
        episodes: int = 16_384
        encoder: str = SENTENCE_ENCODER  # which only a new wording needs
        failures: float = 0.3  # the share of a task's endings that is left out as the least typical
        compared: int = 512  # wordings that a new one is set against: those that share the most words with it
        words: float = 0.3  # the weight of single words, beside the sentence's embedding
        temperature: float = 0.05  # at which a new word is shared among known ones
        ridge: float = 0.5
        resemblance: float = 0.7  # the least cosine with a known wording,
        evidence: float = 0.3  # less up to so much for a word that tells of an outcome
        alike: float = 0.6  # the cosine from which two outcomes are one task
        lead: float = 0.02  # the share by which the best task has to beat any other

    def __init__(self, settings: Settings, sentences: list[str], episodes: int, latent: int) -> None:
        super().__init__(settings, sentences=sentences, episodes=episodes, latent=latent)
        self.sentences = sentences
        self.register_buffer("latents", torch.empty(episodes, latent))
        self.register_buffer("owners", torch.empty(episodes, dtype=torch.long))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self | None:
        """Held-out episodes count too, since a rare task may have no others."""
        ends = [pair for each in (table, fitting.held) for pair in _ends(each)]
        if not ends:
            return None
        kept = np.random.default_rng(0).permutation(len(ends))[: settings.episodes]
        numbers = {sentence: index for index, sentence in enumerate(sorted({ends[i][0] for i in kept}))}
        head = cls(settings, list(numbers), len(kept), model.config.latent)
        owners = torch.tensor([numbers[ends[i][0]] for i in kept])
        head.load_state_dict({"latents": torch.stack([ends[i][1] for i in kept]), "owners": owners})
        return head


def _ends(table: LatentTable) -> list[tuple[str, Float[Tensor, "latent"]]]:
    corpus = table.corpus
    if not any(corpus.tasks):
        return []
    ends = zip(corpus.numbers, corpus.has_end, table.latents[corpus.lengths.cumsum() - 1], strict=True)
    return [(task, latent) for number, is_whole, latent in ends if is_whole and (task := corpus.tasks[number])]
