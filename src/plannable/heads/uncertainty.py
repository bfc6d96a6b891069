"""Epistemic uncertainty: how far a prediction strays from what the model has seen.

No one signal suffices. Dropout is *more* confident on unseen states, and distance in latent space
is blind to actions. So each signal is divided by its own limit from held-out episodes, and the
largest of those ratios is the out-of-distribution (OOD) score. Above 1, the model refuses.
"""

from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.heads.base import Fitting, Head, Heads
from plannable.heads.memory import Memory
from plannable.heads.noise import Noise
from plannable.model.latent_model import LatentModel
from plannable.model.recipe import Options
from plannable.model.table import LatentTable, affordable

SIGNALS = ("observed state", "predicted state", "action in this state", "dropout", "action range")
QUERY_VALUES = 4 << 20  # remembered numbers that one block of queries may read


class Uncertainty(Head):
    name = "uncertainty"
    limits: Tensor  # by signal
    radius: Tensor  # the squared distance at which a state is as foreign as an action one deviation away
    tried_range: Tensor  # the lowest and highest normalised action in the data
    roughest: Tensor  # the largest variance within a chunk in the data
    goal_radius: Tensor  # the squared distance within which a rollout has reached a goal

    class Settings(Options):
        chunks: int = 5  # of the held-out rollouts
        quantile: float = 0.995  # A signal's limit is this quantile over those,
        margin: float = 1.5  # times this,
        few_episodes: float = 3.0  # and twice that if there are only so many, which cannot show the tail.
        beyond_range: float = 0.15  # deviations by which an action may pass the logged range
        radius: float = 4.0  # in units of the typical squared distance to nearby frames
        goal_share: float = 0.25  # of a typical chunk's squared length, within which a goal is reached

    def __init__(self, settings: Settings, block: int, width: int) -> None:
        super().__init__(settings, block=block, width=width)
        self.block = block
        for name, shape in (
            ("limits", len(SIGNALS)),
            ("radius", ()),
            ("tried_range", (2, width)),
            ("roughest", ()),
            ("goal_radius", ()),
        ):
            self.register_buffer(name, torch.ones(shape))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self:
        """The range of actions comes from the table, and the limits from held-out episodes."""
        head, held = cls(settings, model.action_block, model.config.action_width).to(model.device), fitting.held
        extremes = []
        for rows in table.acted_starts(1).split(16_384):
            steps = head.steps(chunks := table.chunks(rows))
            extremes.append((steps.amin((0, 1)), steps.amax((0, 1)), head.roughness(chunks).max()))
        lows, highs, roughest = map(torch.stack, zip(*extremes, strict=True))
        head.tried_range, head.roughest = torch.stack([lows.amin(0), highs.amax(0)]), roughest.max()
        latents, _, changes, residuals = held.transitions(model, 4096)
        around = fitting.heads[Memory].nearby(latents[:512])[0]
        head.radius = settings.radius * (around - latents[:512, None]).square().mean((1, 2)).median() + 1e-8
        head.goal_radius = (settings.goal_share * changes.square().mean(1).median()).maximum(
            2 * residuals.square().mean()
        )

        def highest_signals(rows: Tensor) -> Tensor:
            """Each start has its whole history, as an agent has at all but its first decisions."""
            known = min(held.history, rows.shape[1] - 1)
            state, chunks = held.state(rows[:, :known]), held.chunks(rows[:, known - 1 : -1])
            return head.signals(fitting.heads, state.path(model.predict(state, chunks)), chunks).amax(1)

        windows = held.windows(held.most_chunks(held.history - 1 + settings.chunks) + 1, affordable(model, 4096))
        signals = torch.cat([highest_signals(rows) for rows in windows.split(512)])
        margin = settings.margin * (1 + settings.few_episodes / len(held.corpus))
        head.limits = margin * signals.quantile(settings.quantile, 0).clamp_min(1e-7)
        head.limits[-1].clamp_(min=settings.beyond_range**2)
        if former := fitting.previous.get(cls):  # The weights have seen the old part of `held`.
            head.limits.clamp_(min=former.limits)
        head.figures = {"ceiling": head.ceiling.item(), "refused": (signals > head.limits).any(1).float().mean().item()}
        return head

    @property
    def ceiling(self) -> Float[Tensor, ""]:
        """Ratios are reported in the first signal's unit: squared distance per dimension from remembered data."""
        return self.limits[0]

    def steps(self, chunks: Float[Tensor, "*batch chunk"]) -> Float[Tensor, "*batch block width"]:
        return chunks.unflatten(-1, (self.block, -1))

    def tried_within(self, low: Tensor, high: Tensor) -> tuple[Float[Tensor, "width"], Float[Tensor, "width"]]:
        """Narrow the bounds of a normalised action to those that it would not refuse."""
        slack = self.settings.beyond_range / 2
        return (self.tried_range[0] - slack).clamp(low, high), (self.tried_range[1] + slack).clamp(low, high)

    def roughness(self, chunks: Float[Tensor, "*batch chunk"]) -> Float[Tensor, "*batch"]:
        steps = self.steps(chunks)
        return (steps - steps.mean(-2, keepdim=True)).square().mean((-2, -1))

    def gaps(
        self,
        latents: Float[Tensor, "n q latent"],
        actions: Float[Tensor, "n q width"],
        around: Float[Tensor, "n m latent"],
        tried: Float[Tensor, "n m width"],
    ) -> Float[Tensor, "n q 2"]:
        """Measure to the closest known state, and to the closest known pair of a state and a mean action."""
        states = _distances(latents, around)
        return torch.stack([states.amin(-1), (states / self.radius + _distances(actions, tried)).amin(-1)], -1)

    def remembered_gaps(
        self, memory: Memory, latents: Float[Tensor, "*batch latent"], actions: Tensor
    ) -> Float[Tensor, "*batch 2"]:
        size = max(1, QUERY_VALUES * (32 if latents.is_cuda else 1) // (200 * latents.shape[-1]))
        blocks = zip(*(x.reshape(-1, x.shape[-1]).split(size) for x in (latents, actions)), strict=True)
        gaps = [self.gaps(z[:, None], a[:, None], *memory.nearby(z)) for z, a in blocks]
        return torch.cat(gaps).reshape(*latents.shape[:-1], 2)

    def signals(
        self, heads: Heads, path: Float[Tensor, "*batch chunks+1 latent"], chunks: Float[Tensor, "*batch chunks chunk"]
    ) -> Float[Tensor, "*batch chunks signals"]:
        """`path` is the latent before the first chunk, then the prediction after each."""
        memory, noise, steps = heads[Memory], heads[Noise], self.steps(chunks)
        actions = steps.mean(-2)
        state, action = self.remembered_gaps(memory, path, torch.cat([actions, actions[..., -1:, :]], -2)).unbind(-1)
        beyond = (steps - steps.clamp(*self.tried_range)).square().amax((-2, -1))
        beyond = beyond + (self.roughness(chunks) - self.roughest).relu()
        dropout = noise.disagreement(noise(path[..., :-1, :], chunks))
        return torch.stack([state[..., :1].expand_as(beyond), state[..., 1:], action[..., :-1], dropout, beyond], -1)


def _distances(queries: Float[Tensor, "n q d"], keys: Float[Tensor, "n m d"]) -> Float[Tensor, "n q m"]:
    """They are squared, per dimension."""
    if queries.shape[1] == 1:
        return torch.linalg.vector_norm(keys - queries, dim=-1)[:, None].square() / keys.shape[-1]
    return torch.cdist(queries, keys).square() / keys.shape[-1]
