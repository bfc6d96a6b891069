"""Objectives for the learned distances. Planners hand them predicted latents, so they train on those too."""

import copy

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from plannable.model.distances import DistanceHead
from plannable.model.world_model import WorldModel
from plannable.runtime.allocator import roomy_empty
from plannable.runtime.devices import autocast
from plannable.training.loop import Losses, Objective
from plannable.training.table import LatentTable, affordable, draw, uniform_below

BATCH = 1024
TRM_PAIRS = 100_000
REACH_STEPS = 2  # chunks that a backup may span
REACH_EXPECTILE = 0.9
IMAGINED_CHUNKS, IMAGINED_WINDOWS = 3, 30_000


@torch.no_grad()
def imagine(model: WorldModel, table: LatentTable) -> Float[Tensor, "rows latent"]:
    """The table's latents, with a sample of them replaced by their predictions from 1 to 3 chunks before."""
    windows = table.windows(table.most_chunks(IMAGINED_CHUNKS) + 1, affordable(model, IMAGINED_WINDOWS))
    imagined = roomy_empty(table.latents.shape, model.device, torch.float32).copy_(table.latents)
    for rows in windows[~table.is_passive[windows[:, 0]]].split(1024):
        with autocast(model.device):
            predicted = model.predict(table.state(rows[:, :1]), table.chunks(rows[:, :-1]))
        for depth in range(1, rows.shape[1]):  # one depth at a time, so that no row is written twice at once
            imagined[rows[:, depth]] = predicted[:, depth - 1]
    return imagined


class HeadObjective(Objective):
    def __init__(self, table: LatentTable, imagined: Float[Tensor, "rows latent"], batch: int) -> None:
        super().__init__()
        self.table, self.imagined, self.batch = table, imagined, batch

    def sources(self, rows: Int[Tensor, "n"]) -> Float[Tensor, "n latent"]:
        half = len(rows) // 2
        return torch.cat([self.table.latents[rows[:half]], self.imagined[rows[half:]]])


class TRMObjective(HeadObjective):
    """Regress on the time between two frames of one episode: how long the logging policy took."""

    def __init__(
        self, head: DistanceHead, table: LatentTable, imagined: Tensor, max_gap: int | None, shuffled: bool
    ) -> None:
        super().__init__(table, imagined, BATCH)
        self.head = head
        rows = torch.randint(len(table), (TRM_PAIRS,), device=table.first.device)
        longest = table.last[rows] - table.first[rows]
        gaps = 1 + uniform_below(longest.clamp_max(max_gap) if max_gap else longest)
        self.starts = table.first[rows] + uniform_below(longest - gaps + 1)
        self.ends = self.starts + gaps
        self.labels = (gaps[torch.randperm(len(gaps))] if shuffled else gaps).float()
        head.unit.fill_(self.labels.max())

    def forward(self) -> Losses:
        pairs = torch.randint(TRM_PAIRS, (BATCH,), device=self.starts.device)
        guess = self.head(self.sources(self.starts[pairs]), self.table.goals[self.ends[pairs]])
        return {"gap": F.smooth_l1_loss(guess / self.head.unit, self.labels[pairs] / self.head.unit)}


class ReachObjective(HeadObjective):
    """Fitted value iteration towards the *shortest* route that the data supports, across episodes.

    Only transitions that happened, in the order that they happened, are backed up. An expectile that
    favours the shorter time stands in for the minimum over actions.
    """

    def __init__(self, head: DistanceHead, table: LatentTable, imagined: Tensor, batch: int = BATCH) -> None:
        super().__init__(table, imagined, batch)
        self.head = head
        self.target = copy.deepcopy(head).requires_grad_(False)
        rows = torch.arange(len(table), device=table.last.device)
        self.starts = rows[rows < table.last]

    def forward(self) -> Losses:
        table, rows = self.table, draw(self.starts, self.batch)
        room = table.last[rows] - rows
        steps = 1 + uniform_below(room.clamp_max(REACH_STEPS * table.block))
        kind = torch.rand(self.batch, device=rows.device)
        ahead = torch.where(kind < 0.2, room.clamp_max(REACH_STEPS * table.block), room.clamp_max(100))
        goals = torch.where(kind < 0.5, rows + uniform_below(ahead + 1), torch.randint_like(rows, len(table)))
        goal_latents, gaps = table.goals[goals], goals - rows
        with torch.no_grad():
            backed_up = steps + self.target(table.latents[rows + steps], goal_latents)
            on_the_way = (gaps >= 0) & (gaps <= room)
            target = torch.where(on_the_way, torch.minimum(backed_up, gaps), backed_up)
        excess = (self.head(self.sources(rows), goal_latents) - target) / self.head.unit
        return {"expectile": (torch.where(excess > 0, REACH_EXPECTILE, 1 - REACH_EXPECTILE) * excess.square()).mean()}

    @torch.no_grad()
    def after_step(self) -> None:
        torch._foreach_lerp_(list(self.target.parameters()), list(self.head.parameters()), 0.05)


class TaskObjective(HeadObjective):
    """Regress on the distance between logged states."""

    def __init__(self, head: DistanceHead, table: LatentTable, imagined: Tensor) -> None:
        super().__init__(table, imagined, BATCH)
        assert table.states is not None
        self.head, self.distance = head, StateDistance(table.states, table.last)

    def forward(self) -> Losses:
        table = self.table
        rows = torch.randint(len(table), (BATCH,), device=table.last.device)
        nearby = (rows + torch.randint_like(rows, -30, 31)).clamp(table.first[rows], table.last[rows])
        is_near = torch.rand_like(rows, dtype=torch.float32) < 0.7
        goals = torch.where(is_near, nearby, torch.randint_like(rows, len(table)))
        guess = self.head(self.sources(rows), table.goals[goals])
        return {"distance": F.smooth_l1_loss(guess, self.distance(rows, goals), beta=0.2)}


class StateDistance:
    """Between rows of logged states, with each dimension in units of its deviation, and angles the short way round.

    An angle is a dimension that spans a full turn, and that jumps by over half of one within an episode.
    """

    def __init__(self, states: Float[Tensor, "rows state"], last: Int[Tensor, "rows"]) -> None:
        self.states, self.units = states, states.std(0).clamp_min(1e-6)
        spans = states.amax(0) - states.amin(0)
        jumps = states.diff(dim=0)[last.diff() == 0].abs().amax(0)
        self.periods = torch.full_like(spans, torch.inf)
        for turn in (2 * torch.pi, 360.0):
            self.periods[(spans > 0.95 * turn) & (spans < 1.001 * turn) & (jumps > turn / 2)] = turn

    def __call__(self, rows: Int[Tensor, "n"], others: Int[Tensor, "n"]) -> Float[Tensor, "n"]:
        gaps = (self.states[rows] - self.states[others]).abs()
        return torch.linalg.vector_norm(gaps.minimum(self.periods - gaps) / self.units, dim=1)
