"""Find the logged task that a sentence asks for, or refuse it.

Nobody has said which wordings mean the same, but their episodes end alike. So kernel ridge regression maps a wording
to the mean embedding (Smola et al., 2007) of its endings, and a new one takes the known task that is closest to that.
"""

import functools
import re

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.heads.endings import Endings
from plannable.model.encoders.text import embedding
from plannable.model.recipe import PLACES
from plannable.runtime.errors import PlannableError, require
from plannable.tasks.likeness import led_by
from plannable.world.world_model import WorldModel

LISTED = 5  # known tasks in a refusal
ENDINGS_EACH = 64  # of one wording, that stand for its outcome


def words_of(sentence: str) -> tuple[str, ...]:
    return tuple(re.findall(r"(?<!\w)[-+]?\d+(?:\.\d+)?|\w+", sentence.casefold()))


class Wording:
    def __init__(self, model: WorldModel) -> None:
        self._model = model
        self._latest: tuple[list[int], Regression] | None = None

    @functools.cached_property
    def _endings(self) -> Endings:
        require(
            Endings in self._model.heads,
            "The goal is a sentence, but the model knows none. Fit it on episodes that have a task.",
        )
        return self._model.heads[Endings]

    @functools.cached_property
    def _words(self) -> list[tuple[str, ...]]:
        return list(map(words_of, self._endings.sentences))

    def places(self, sentence: str) -> Float[Tensor, "places latent+1"]:
        """They are the task's more typical endings, since some of its episodes may have failed."""
        model, endings, words = self._model, self._endings, words_of(sentence)
        require(words, "The sentence has no words.")
        chosen = [index for index, known in enumerate(endings.sentences) if known == sentence]
        chosen = chosen or [index for index, known in enumerate(self._words) if known == words]
        chosen = chosen or [self._meant(sentence)]
        latents = endings.latents[torch.isin(endings.owners, endings.owners.new_tensor(chosen))][: 8 * PLACES]
        latents = model.without_novelty(latents)
        apart = torch.cdist(latents, latents).quantile(0.25, 1)
        kept = apart.argsort()[: min(PLACES, len(latents) - int(endings.settings.failures * len(latents)))]
        places, mean = torch.nn.functional.pad(latents[kept], (0, 1)), latents[kept].mean(0, keepdim=True)
        # The mean of two alternatives, such as two corners, lies among no endings.
        is_typical = torch.cdist(mean, latents).quantile(0.25) <= apart.median() and model.unfamiliarity(mean) <= 1
        return led_by(model, mean, places[: PLACES - 1]) if is_typical else places

    def _meant(self, sentence: str) -> int:
        endings, words = self._endings, set(words_of(sentence))
        sharing = sorted(range(len(self._words)), key=lambda index: -len(words.intersection(self._words[index])))
        compared = sorted(sharing[: endings.settings.compared])
        if self._latest is None or self._latest[0] != compared:
            self._latest = compared, Regression(endings, compared)
        return compared[self._latest[1].choose(sentence)]


class Regression:
    """It reads a sentence's embedding and its single words, since the first hardly tells left from right."""

    def __init__(self, endings: Endings, compared: list[int]) -> None:
        self._settings, self._sentences = endings.settings, [endings.sentences[index] for index in compared]
        vocabulary = sorted({word for sentence in self._sentences for word in words_of(sentence)})
        self._vocabulary, self._embeddings = self._embedded(vocabulary), self._embedded(self._sentences)
        self._outcomes = outcomes = _outcome_products(endings, compared)
        features = torch.stack(list(map(self._features, self._sentences)))
        self._mean = features.mean(0)
        features = features - self._mean
        gram = features @ features.T
        ridge = (self._settings.ridge * gram.diag().mean() + 1e-9) * torch.eye(len(gram))
        self._weights = features.T @ torch.linalg.solve(gram + ridge, outcomes)
        uses = torch.tensor([[word in own for word in vocabulary] for own in map(words_of, self._sentences)]).float()
        # How alike the outcomes of a word's sentences are: 0 for "the", and 1 for the name of a place.
        agreement = ((outcomes @ uses) * uses).sum(0) / (uses.sum(0) * (outcomes.diag() @ uses) + 1e-9)
        self._telling = agreement.clamp(0, 1).sqrt()

    def choose(self, sentence: str) -> int:
        """A sentence has to resemble a known one, and the more so the less its words tell of an outcome."""
        settings, lengths = self._settings, self._outcomes.diag().clamp_min(1e-12).sqrt()
        similarities = self._embeddings @ embedding(settings.encoder, sentence)
        evidence = (self._word_similarities(sentence) ** 3 * self._telling).max()
        if similarities.max() + settings.evidence * evidence < settings.resemblance:
            nearest = [self._sentences[index] for index in similarities.argsort(descending=True)[:LISTED]]
            raise PlannableError(f"The model knows no task like “{sentence}”. The nearest that it knows are {nearest}.")
        scores = (self._features(sentence) - self._mean) @ self._weights / lengths
        best = int(scores.argmax())
        rivals = scores.where(self._outcomes[best] < settings.alike * lengths * lengths[best], -torch.inf)
        require(
            not (lengths[best] > 1e-3 and rivals.max() > (1 - settings.lead) * scores[best]),
            f"“{sentence}” could mean “{self._sentences[best]}” or “{self._sentences[rivals.argmax()]}”. Say which.",
        )
        return best

    def _embedded(self, texts: list[str] | tuple[str, ...]) -> Float[Tensor, "n width"]:
        return torch.stack([embedding(self._settings.encoder, text) for text in texts])

    def _word_similarities(self, sentence: str) -> Float[Tensor, "words vocabulary"]:
        return (self._embedded(words_of(sentence) or (sentence,)) @ self._vocabulary.T).relu()

    def _features(self, sentence: str) -> Float[Tensor, "features"]:
        """A new word counts for the known ones that are most like it, as far as they are."""
        similarities = self._word_similarities(sentence)
        bag = ((similarities / self._settings.temperature).softmax(1) * similarities.amax(1, keepdim=True) ** 2).amax(0)
        return torch.cat([embedding(self._settings.encoder, sentence), self._settings.words * bag])


def _outcome_products(endings: Endings, compared: list[int]) -> Float[Tensor, "compared compared"]:
    """Give the inner products of the wordings' centred mean embeddings, under a Gaussian kernel."""
    each = max(1, min(ENDINGS_EACH, 4096 // len(compared)))
    groups = [endings.latents[endings.owners == index][:each].cpu() for index in compared]
    squares = torch.cdist(latents := torch.cat(groups), latents).square()
    means = torch.block_diag(*(torch.full((1, len(x)), 1 / len(x)) for x in groups))
    means = means - means.mean(0)
    return means @ (-2 * squares / (squares.mean() + 1e-12)).exp() @ means.T
