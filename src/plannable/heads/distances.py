"""Learned distances from a state's summary to a goal, which planners use as costs."""

import copy
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from plannable.heads.base import Fitting, GoalObjective, Head, Trained
from plannable.model.latent_model import LatentModel
from plannable.model.layers import ResidualMLP, Waves, mlp
from plannable.model.table import LatentTable, draw, uniform_below
from plannable.model.trainer import Losses


class DistanceSettings(Trained):
    hidden: int = 256
    depth: int = 0  # residual blocks
    waves: int = 16  # Fourier features of each latent


class DistanceHead(Head):
    """An MLP reads `[z, goal, z - goal, |z - goal|]`. Nothing makes it symmetric.

    One that `sees_motion` also reads the change of the latent over the last chunk, where that is known.
    """

    unit: Tensor

    def __init__(
        self,
        settings: DistanceSettings,
        latent: int,
        hidden: int,
        depth: int,
        sees_motion: bool = False,
        waves: int = 0,
        directness: float = 0.0,
    ) -> None:
        super().__init__(
            settings,
            latent=latent,
            hidden=hidden,
            depth=depth,
            sees_motion=sees_motion,
            waves=waves,
            directness=directness,
        )
        self.waves = Waves(latent, waves)
        self.sees_motion, inputs = sees_motion, 2 * (latent + self.waves.width) + sees_motion * (latent + 1)
        body = ResidualMLP(inputs, hidden, depth, hidden) if depth else mlp(inputs, hidden, hidden)
        self.hidden, self.out = nn.Sequential(body, nn.SiLU()), nn.Linear(hidden, 1)
        self.register_buffer("unit", torch.ones(()))  # the distance that an output of 1 stands for

    @classmethod
    def new(cls, model: LatentModel, settings: DistanceSettings, previous: Self | None = None) -> Self:
        if previous is not None:
            return copy.deepcopy(previous).requires_grad_()
        return cls(
            settings,
            model.config.latent,
            settings.hidden,
            settings.depth,
            cls is Reach and model.has_momentum,
            settings.waves,
        )

    def hot_layers(self) -> nn.Module:
        return self.hidden

    def forward(
        self,
        latents: Float[Tensor, "*#batch latent"],
        goals: Float[Tensor, "*#batch latent"],
        change: Tensor | None = None,
    ) -> Float[Tensor, "*batch"]:
        """`change` is NaN or left out where it is not known."""
        gap = latents - goals
        inputs = [*torch.broadcast_tensors(self.waves(latents), self.waves(goals)), gap, gap.abs()]
        if self.sees_motion:
            change = torch.full_like(gap, torch.nan) if change is None else change.expand_as(gap)
            inputs += [change.nan_to_num(0), change[..., :1].isfinite()]
        hidden = self.hidden(torch.cat(inputs, -1))
        with torch.autocast(hidden.device.type, enabled=False):  # bfloat16 would round to whole steps
            return F.softplus(self.out(hidden.float())[..., 0]) * self.unit


class Reach(DistanceHead):
    """Counts the steps along the shortest route that the data supports, across episodes.

    It is fitted by value iteration, in which only transitions that happened are backed up. An expectile that favours
    the shorter time stands in for the minimum over actions, as in implicit Q-learning (Kostrikov et al., 2022).
    """

    name = "reach"

    class Settings(DistanceSettings):
        steps: float = 1.0
        later_steps: float = 1.0
        priority: float = 1.0
        gpu_batch: int | None = 4096
        learning_rate: float = 6e-3
        muon: bool = True
        update_slowdown: float = 4.0  # of the learning rate, when it goes on from an earlier head
        unit: float = 20.0  # the steps that an output of 1 stands for
        backup_chunks: int = 2
        expectile: float = 0.9
        target_rate: float = 0.05
        near_goals: float = 0.2  # the share of goals that lie within a backup
        own_goals: float = 0.5  # and within `longest_gap` steps of the same episode
        longest_gap: int = 100
        measured_chunks: int = 5
        with_history: float = 0.75  # the share of examples that show their motion, if the model has a history

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self:
        head = cls.new(model, settings, fitting.previous.get(cls))
        head.unit.fill_(settings.unit)
        fitting.train(ReachObjective(head, table), 1 / settings.update_slowdown if cls in fitting.previous else 1)
        rows = fitting.held.windows(fitting.held.most_chunks(settings.measured_chunks) + 1, 2048)
        needed = head(*fitting.held.latents[rows[:, [0, -1]]].unbind(1)).median() / (rows[0, -1] - rows[0, 0])
        head.shape["directness"] = min(1.0, float(needed))
        head.figures = {"directness": head.directness}
        return head

    @property
    def directness(self) -> float:
        """The share of their time that held-out episodes needed to get where they went. An expert's is near 1."""
        return self.shape["directness"]


class ReachObjective(GoalObjective):
    def __init__(self, head: Reach, table: LatentTable) -> None:
        super().__init__(head, table)
        self.target = copy.deepcopy(head).requires_grad_(False)
        rows = torch.arange(len(table), device=table.last.device)
        self.starts = rows[rows < table.last]

    def forward(self) -> Losses:
        table, settings, rows = self.table, self.settings, draw(self.starts, self.batch)
        room = table.last[rows] - rows
        near = room.clamp_max(settings.backup_chunks * table.block)
        steps = 1 + uniform_below(near)
        kind = torch.rand(self.batch, device=rows.device)
        ahead = torch.where(kind < settings.near_goals, near, room.clamp_max(settings.longest_gap))
        goals = torch.where(
            kind < settings.own_goals, rows + uniform_below(ahead + 1), torch.randint_like(rows, len(table))
        )
        goal_latents, gaps = table.goals[goals], goals - rows
        with torch.no_grad():
            backed_up = steps + self.target(table.latents[rows + steps], goal_latents, self._change(rows + steps))
            on_the_way = (gaps >= 0) & (gaps <= room)
            target = torch.where(on_the_way, torch.minimum(backed_up, gaps), backed_up)
        excess = (
            self.head(self.sources(rows), goal_latents, self._change(rows, settings.with_history)) - target
        ) / self.head.unit
        return {
            "expectile": (torch.where(excess > 0, settings.expectile, 1 - settings.expectile) * excess.square()).mean()
        }

    def _change(self, rows: Int[Tensor, "n"], share: float = 1.0) -> Tensor | None:
        return self.table.change(rows, share) if self.head.sees_motion else None

    @torch.no_grad()
    def after_step(self) -> None:
        torch._foreach_lerp_(list(self.target.parameters()), list(self.head.parameters()), self.settings.target_rate)


class TRM(DistanceHead):
    """Regresses on the time that the logging policy took between two frames (Li, Wang and Liu, arXiv 2605.22164)."""

    name = "trm"

    class Settings(DistanceSettings):
        pairs: int = 100_000
        longest_chunks: int | None = None  # between the frames of a pair
        shuffled: bool = False

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self:
        fitting.train(TRMObjective(head := cls.new(model, settings), table))
        return head


class ShuffledTRM(TRM):
    """A control for research, with shuffled labels."""

    name = "trm_shuffled"

    class Settings(TRM.Settings):
        shuffled: bool = True


class ShortTRM(TRM):
    """A control for research, which sees only short gaps."""

    name = "trm_short"

    class Settings(TRM.Settings):
        longest_chunks: int | None = 2


class TRMObjective(GoalObjective):
    def __init__(self, head: TRM, table: LatentTable) -> None:
        super().__init__(head, table)
        max_gap, shuffled = (self.settings.longest_chunks or 0) * table.block, self.settings.shuffled
        rows = torch.randint(len(table), (self.settings.pairs,), device=table.first.device)
        longest = table.last[rows] - table.first[rows]
        gaps = 1 + uniform_below(longest.clamp_max(max_gap) if max_gap else longest)
        self.starts = table.first[rows] + uniform_below(longest - gaps + 1)
        self.ends = self.starts + gaps
        self.labels = (gaps[torch.randperm(len(gaps))] if shuffled else gaps).float()
        head.unit.fill_(self.labels.max())

    def forward(self) -> Losses:
        pairs = torch.randint(len(self.starts), (self.batch,), device=self.starts.device)
        guess = self.head(self.sources(self.starts[pairs]), self.table.goals[self.ends[pairs]])
        return {"gap": F.smooth_l1_loss(guess / self.head.unit, self.labels[pairs] / self.head.unit)}


class TaskDistance(DistanceHead):
    """Regresses on the distance between logged states."""

    name = "task"

    class Settings(DistanceSettings):
        later_steps: float = 0.08
        learning_rate: float = 2e-3
        near_goals: float = 0.7  # the share of goals that lie within `near` steps in the same episode
        near: int = 30

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self | None:
        if table.acted.states is None:
            return None
        fitting.train(TaskObjective(head := cls.new(model, settings), table.acted))
        return head


class TaskObjective(GoalObjective):
    def __init__(self, head: TaskDistance, table: LatentTable) -> None:
        super().__init__(head, table)
        assert table.states is not None
        self.distance = StateDistance(table.states, table.last)

    def forward(self) -> Losses:
        table, near = self.table, self.settings.near
        rows = torch.randint(len(table), (self.batch,), device=table.last.device)
        nearby = (rows + torch.randint_like(rows, -near, near + 1)).clamp(table.first[rows], table.last[rows])
        is_near = torch.rand_like(rows, dtype=torch.float32) < self.settings.near_goals
        goals = torch.where(is_near, nearby, torch.randint_like(rows, len(table)))
        guess = self.head(self.sources(rows), table.goals[goals])
        return {"distance": F.smooth_l1_loss(guess, self.distance(rows, goals), beta=0.2)}


class StateDistance:
    """Measures between rows of logged states, with each dimension in units of its deviation, and angles the short way
    round.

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
