"""A reward, and the discounted sum of those that can follow a state if the agent does its best.

The value is fitted as in implicit Q-learning (Kostrikov et al., 2022): only logged transitions are backed up, and an
expectile that favours the better ones stands in for the maximum over actions.
"""

import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from plannable.data.store import REWARDS
from plannable.heads.base import Fitting, Head, Heads, Trained
from plannable.heads.distances import Reach
from plannable.model.dynamics import State
from plannable.model.latent_model import LatentModel
from plannable.model.layers import Chunks, Standardise, Trajectory, Waves, mlp
from plannable.model.recipe import PLACES
from plannable.model.table import LatentTable, draw
from plannable.model.trainer import Losses, Objective


@dataclass(frozen=True)
class Labels:
    """Chunks with what they earned."""

    moments: State  # each of two frames, and the chunk between them
    rewards: Float[Tensor, "n"]  # the mean of a chunk's steps
    has_terminated: Bool[Tensor, "n"]


class Value(Head):
    """Both networks read a moment: its latent, with the change and the chunk that led to it.

    Rewards are centred and scaled. Nothing is earned after an episode has terminated, which is then worth `ending`.
    """

    name = "value"
    sees_motion: Tensor
    ending: Tensor
    pace: Tensor  # the value that one step on the way to the best places gains
    places: Tensor  # the latents of the remembered frames of most value, each with the steps that it falls short by

    class Settings(Trained):
        steps: float = 0.35
        priority: float = 1.0
        batch: int = 384
        learning_rate: float = 4e-3
        muon: bool = True
        hidden: int = 128
        waves: int = 32
        horizon: float = 100.0  # steps, over which a reward is discounted by e
        expectile: float = 0.9
        target_rate: float = 0.1
        notable: float = 0.01  # The best share of the moments, and those that terminate,
        emphasis: float = 0.125  # make up this share of a batch.
        unit: float = 4.0  # the value that an output of 1 stands for

    def __init__(self, settings: Settings, latent: int, chunk: int, block: int) -> None:
        super().__init__(settings, latent=latent, chunk=chunk, block=block)
        self.discount = (1 - 1 / settings.horizon) ** block
        self.waves, self.motion = Waves(latent, settings.waves), Standardise(latent, shared_scale=True)
        inputs, hidden = self.waves.width + latent + chunk, settings.hidden
        self.outcome, self.value = mlp(inputs, hidden, hidden, 2), mlp(inputs, hidden, hidden, 1)
        self.register_buffer("sees_motion", torch.ones(()))
        self.register_buffer("ending", torch.zeros(()))
        self.register_buffer("pace", torch.ones(()))
        self.register_buffer("places", torch.zeros(PLACES, latent + 1))

    @classmethod
    def new(cls, model: LatentModel) -> Self:
        settings = cls.settings_from(model.recipe.heads.get(cls.name))
        return cls(settings, model.config.latent, model.config.chunk, model.action_block).to(model.device)

    @classmethod
    def is_wanted(cls, table: LatentTable, previous: Heads) -> bool:
        return cls in previous or bool(table.corpus.has([REWARDS], table.acted.corpus.starts).any())

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self | None:
        """An update has no rewards, so it keeps the former guess at them, and fits their value to its own data."""
        if former := fitting.previous.get(cls):
            head, labels = copy.deepcopy(former), None
            head.value.requires_grad_()
        elif (labels := fitting.labels or logged(table)) is not None:
            head = cls.new(model)
            head.sees_motion.fill_(model.config.predictor.history > 1)
            head.motion.adapt(labels.moments.change)
        else:
            return None
        fitting.train(ValueObjective(head, table.acted, labels))
        head._find_places(table.acted, fitting.heads[Reach])
        return head

    def to_vector(self) -> Float[Tensor, "values"]:
        """The places come first, as in the embedding of any other task."""
        return torch.cat([x.flatten() for x in self._tensors()])

    def take_vector(self, vector: Float[Tensor, "values"]) -> None:
        for own, given in zip(self._tensors(), vector.split([x.numel() for x in self._tensors()]), strict=True):
            own.copy_(given.view_as(own))

    def _tensors(self) -> list[Tensor]:
        return [self.places, *(x for name, x in self.state_dict().items() if name != "places")]

    def features(self, before: Tensor, after: Tensor, chunks: Tensor) -> Float[Tensor, "*batch features"]:
        return torch.cat([self.waves(after), self.motion(after - before), chunks.nan_to_num(0)], -1)

    def worth(self, features: Tensor, network: torch.nn.Module | None = None) -> Float[Tensor, "*batch"]:
        place, motion = features.tensor_split([self.waves.width], -1)
        return self.settings.unit * (network or self.value)(torch.cat([place, motion * self.sees_motion], -1))[..., 0]

    def outcomes(self, features: Tensor) -> tuple[Float[Tensor, "*batch"], Float[Tensor, "*batch"]]:
        """Give the reward of the chunk that led to a moment, and the chance that it has terminated there."""
        reward, logit = self.outcome(features).float().unbind(-1)
        return reward, logit.sigmoid() * (self.ending != 0)

    def forward(self, path: Trajectory, chunks: Chunks) -> Float[Tensor, "*batch"]:
        """Give the steps that a plan is ahead by. Its return is averaged over where the value takes over from it."""
        features = self.features(path[..., :-1, :], path[..., 1:, :], chunks)
        rewards, ends = self.outcomes(features)
        weights = (self.discount * (1 - ends)).cumprod(-1)
        earned = F.pad(weights[..., :-1], (1, 0), value=1) * (rewards + self.discount * ends * self.ending)
        return (earned.cumsum(-1) + weights * self.worth(features)).mean(-1) / self.pace

    def _find_places(self, table: LatentTable, reach: Reach) -> None:
        """A value counts on moving on, but an agent may stay at its place. So the worth of staying counts as much."""
        rows = table.windows(2, 32_768)
        latents, features = table.latents[rows[:, 1]], _features(self, table, rows[:, 1])
        (rewards, ends), count = self.outcomes(features), len(self.places)
        values = rewards + self.discount * torch.lerp(self.worth(features), self.ending, ends)
        scores = values + rewards * (1 - ends) / (1 - self.discount)
        best = scores.argsort(descending=True)[torch.arange(count, device=rows.device) % len(values)]
        steps = reach(latents[:256, None], latents[best]).amin(1).mean()
        self.pace.copy_((values.max() - values.mean()).clamp_min(1e-3) / steps.clamp_min(table.block))
        self.places.copy_(torch.cat([latents[best], (scores[best[0]] - scores[best, None]) / self.pace], 1))


def _features(head: Value, table: LatentTable, rows: Int[Tensor, "n"]) -> Tensor:
    return head.features(table.latents[rows - table.block], table.latents[rows], table.chunks(rows - table.block))


def _terminal_rows(table: LatentTable) -> Bool[Tensor, "rows"]:
    corpus, flags = table.corpus, np.zeros(len(table), bool)
    if corpus.terminated:
        flags[corpus.lengths.cumsum() - 1] = np.array(corpus.terminated)[corpus.numbers] & corpus.has_end
    return torch.from_numpy(flags).to(table.latents.device)


def logged(table: LatentTable, most: int = 400_000) -> Labels | None:
    corpus = table.corpus
    usable = corpus.has([REWARDS], corpus.starts)[:, 0] & corpus.is_active & (corpus.lengths > table.block)
    if corpus.rewards is None or not usable.any():
        return None
    table = table.where(usable)
    rows = table.windows(2, most)
    steps = table.stored_rows(rows[:, 0])[:, None] + np.arange(table.block)
    rewards = torch.from_numpy(corpus.rewards.take(steps).mean((1, 2))).to(table.latents)
    ends = _terminal_rows(table)[rows[:, 1]]
    is_telling = rewards.min() < rewards.max() or (ends.any() and rewards.any())  # and no mere placeholder
    return Labels(table.state(rows), rewards, ends) if is_telling else None


class ValueObjective(Objective):
    """Values are backed up with the predicted rewards, so they need labels for only some of the data."""

    def __init__(self, head: Value, table: LatentTable, labels: Labels | None) -> None:
        super().__init__()
        self.head, self.table, self.labels, self.settings = head, table, labels, head.settings
        self.target = copy.deepcopy(head.value).requires_grad_(False)
        rows = torch.arange(len(table), device=table.last.device)
        # Where an episode terminates, its last chunk may be shorter.
        is_followed = (rows + table.block <= table.last) | (_terminal_rows(table)[table.last] & (rows < table.last))
        is_usable = table.is_exact & is_followed & (rows - table.block >= table.first)
        self.rows = rows[is_usable] if is_usable.any() else table.starts(1) + table.block
        self.late = self.rows[table.last[self.rows] - self.rows <= 2 * table.block]
        self.late = self.late[_terminal_rows(table)[table.last[self.late]]]
        if labels is not None:
            ends, mean = labels.has_terminated, labels.rewards.mean()
            scale = labels.rewards.std(correction=0) + mean.abs() * ends.any() + 1e-12
            head.ending.copy_((-mean / scale / (1 - head.discount) + 1e-6) * ends.any())
            self.rewards, self.every = (labels.rewards - mean) / scale, torch.arange(len(ends), device=ends.device)
            best = self.rewards.topk(int(self.settings.notable * len(ends)) + 1).indices
            self.notable = torch.cat([best[self.rewards[best] > self.rewards.min()], self.every[ends]])

    def forward(self) -> Losses:
        head, table, settings = self.head, self.table, self.settings
        rows = self._drawn(self.rows, self.late)
        with torch.no_grad():
            following = _features(head, table, (rows + table.block).minimum(table.last[rows]))
            rewards, ends = head.outcomes(following)
            target = rewards + head.discount * torch.lerp(head.worth(following, self.target).float(), head.ending, ends)
        gain = (target - head.worth(_features(head, table, rows))) / settings.unit
        losses = {"value": (torch.where(gain > 0, settings.expectile, 1 - settings.expectile) * gain.square()).mean()}
        if self.labels is None:
            return losses
        chosen = self._drawn(self.every, self.notable)
        latents, chunks = self.labels.moments[chosen].tensors
        reward, logit = head.outcome(head.features(latents[:, 0], latents[:, 1], chunks[:, 0])).float().unbind(-1)
        termination = F.binary_cross_entropy_with_logits(logit, self.labels.has_terminated[chosen].float())
        return losses | {"reward": F.smooth_l1_loss(reward, self.rewards[chosen]), "termination": termination}

    def _drawn(self, every: Tensor, notable: Tensor) -> Int[Tensor, "batch"]:
        count = int(self.settings.emphasis * self.settings.batch)
        return torch.cat([draw(every, self.settings.batch - count), draw(notable if len(notable) else every, count)])

    @torch.no_grad()
    def after_step(self) -> None:
        torch._foreach_lerp_(
            list(self.target.parameters()), list(self.head.value.parameters()), self.settings.target_rate
        )
