"""Find the remembered frames that have what a goal asks for, and move them the rest of the way to it."""

import functools

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from plannable.heads.memory import Memory
from plannable.heads.noise import Noise
from plannable.model.recipe import PLACES
from plannable.world.world_model import WorldModel

Places = Float[Tensor, "places latent+1"]
SEARCHED, PAIRS, ITERATIONS = 100_000, 8192, 100


def with_values(
    model: WorldModel, latents: Float[Tensor, "n latent"], gaps: Float[Tensor, "n values"], mismatch: Float[Tensor, "n"]
) -> Places:
    """Take the latents of least mismatch, and move each by what a local linear fit says would close its `gaps`."""
    near = mismatch.topk(min(8 * PLACES, len(latents)), largest=False).indices
    around, gaps = latents[near], gaps[near]
    centred = gaps - gaps.mean(0)
    gram = centred.T @ centred / len(near)
    ridge = (1e-2 * gram.trace() / len(gram) + 1e-8) * torch.eye(len(gram), device=gram.device)
    slopes = torch.linalg.solve(gram + ridge, centred.T @ around / len(near))
    return _moved(model, around[:PLACES], -gaps[:PLACES] @ slopes)


def _moved(model: WorldModel, latents: Tensor, moves: Tensor) -> Places:
    """The further a frame had to be moved, the less sure it is, and the least sure are left out."""
    chunks = moves.square().mean(1, keepdim=True).sqrt() / model.heads[Noise].shape["stride"]
    shortfalls = model.recipe.planning.mismatch * model.action_block * chunks
    places = torch.cat([model.without_novelty(latents + moves), shortfalls], 1)
    return places[shortfalls[:, 0] <= shortfalls.min() + model.recipe.planning.shortfall]


def led_by(model: WorldModel, centre: Float[Tensor, "1 latent"], others: Places) -> Places:
    """The agent heads for the `centre`, since the place that `reach` finds nearest is often one that it misjudges."""
    detours = model.steps_between(others[:, :-1], centre) + model.action_block
    return torch.cat([F.pad(centre, (0, 1)), others + F.pad(detours[:, None], (centre.shape[1], 0))])


class Likeness:
    """A few examples cannot show every direction in which they might vary. So each is judged along axes that change
    independently of one another, as an arm and an object do.
    """

    def __init__(self, model: WorldModel) -> None:
        self._model = model

    @functools.cached_property
    def _latents(self) -> Float[Tensor, "n latent"]:
        latents = self._model.heads[Memory].latents
        return self._model.without_novelty(latents[:: len(latents) // SEARCHED + 1].float())

    @functools.cached_property
    def _axes(self) -> tuple[Float[Tensor, "latent axes"], Float[Tensor, "axes latent"], Float[Tensor, "n axes"]]:
        """Give the maps to the axes and back, and remembered frames along them, where they have unit variance."""
        model, memory = self._model, self._model.heads[Memory]
        rows = torch.linspace(0, len(memory) - 1, min(PAIRS, len(memory)), device=model.device).long()
        later = (rows + model.action_block).minimum(
            memory.starts[torch.searchsorted(memory.starts, rows, right=True)] - 1
        )
        before, after = (model.without_novelty(memory.latents[memory.slots[x]].float()).cpu() for x in (rows, later))
        onto = independent_axes(after - before).to(model.device)
        onto = onto / (self._latents @ onto).std(0).clamp_min(1e-6)
        return onto, torch.linalg.pinv(onto.cpu()).to(onto), self._latents @ onto

    def places(self, examples: Float[Tensor, "examples latent"]) -> Places:
        """Their mean comes first, since it has what they share and little else. Any other place meets the task too."""
        model, (onto, back, remembered) = self._model, self._axes
        shown = (examples := model.without_novelty(examples)) @ onto
        weights = (shown.var(0, correction=0) + model.recipe.planning.agreement) ** -2
        gaps = remembered - shown.mean(0)
        near = (gaps.square() @ weights).topk(min(PLACES * 3 // 4 - 1, len(gaps)), largest=False).indices
        moves = -(gaps[near] * weights / weights.max()) @ back
        found = _moved(model, self._latents[near], moves)
        mean = examples.mean(0, keepdim=True)
        is_real = len(examples) == 1 or model.unfamiliarity(mean) <= 1
        centre, exact = mean if is_real else found[:1, :-1], examples[: PLACES // 4]
        return led_by(model, centre, torch.cat([found, F.pad(exact, (0, 1))]))


def independent_axes(changes: Float[Tensor, "n latent"]) -> Float[Tensor, "latent axes"]:
    """Find those along which changes are sparse (Klindt et al., 2021), by FastICA (Hyvärinen, 1999)."""
    variances, directions = torch.linalg.eigh(changes.T @ changes / len(changes))
    kept = variances > 1e-6 * variances.max()
    whitening = directions[:, kept] / (variances[kept] + 1e-3 * variances.mean()).sqrt()
    white, rotation = changes @ whitening, torch.eye(int(kept.sum()))
    for _ in range(ITERATIONS):
        signs = (4 * white @ rotation).tanh()
        left, _, right = torch.linalg.svd(white.T @ signs / len(white) - rotation * 4 * (1 - signs.square()).mean(0))
        rotation = left @ right
    return whitening @ rotation
