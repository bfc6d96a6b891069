"""What the logged behaviour did next, given where it was and where it was some steps later.

It describes the data. Planners may draw proposals from it, but it chooses nothing. It is fitted in hindsight, as in
goal-conditioned supervised learning (Ghosh et al., 2021): any later frame was a goal that the actions reached.
"""

import copy
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from plannable.heads.base import Fitting, GoalObjective, Head, Trained
from plannable.model.dynamics import State
from plannable.model.latent_model import LatentModel
from plannable.model.layers import Latent, ResidualMLP, Waves
from plannable.model.table import LatentTable, draw
from plannable.model.trainer import Losses
from plannable.runtime.devices import autocast

Mixture = tuple[
    Float[Tensor, "*batch modes"], Float[Tensor, "*batch modes values"], Float[Tensor, "*batch modes values"]
]
"""Each mode's log weight, and the centres and scales of its Laplace distributions."""


class ActionPrior(Head):
    """A mixture density network (Bishop, 1994) gives the next normalised chunk, with targets as changes.

    It is never told of the last actions, since it would learn to go on with them whatever the goal (Wen et al., 2020).
    So of targets it says where they should be, now and through the chunk. A second, small network knows nothing of
    the state or the goal, and joins that onto how they really move, as smoothly as the data did.
    """

    name = "prior"

    gearing: Tensor  # the typical changes of each target that make one unit of its lead, and 0 for other values

    class Settings(Trained):
        steps: float = 1.0
        later_steps: float = 1.5
        priority: float = 1.0
        batch: int = 640
        batch_values: int = 32_000  # the most of a batch's actions on a CPU, so that a wide robot still gets many steps
        gpu_batch: int | None = 4096
        learning_rate: float = 2e-3
        weight_decay: float = 0.01
        muon: bool = True
        width: int = 192
        depth: int = 2
        waves: int = 16  # the most Fourier features of the latent,
        frames_per_wave: int = 10_000  # since they help to learn few frames by heart
        smoother: int = 128  # its hidden width
        pace: float = 25.0  # Targets move as they did in the data so many steps before a goal, at most.
        braking: float = 3.0  # steps
        modes: int = 6
        least_spread: float = 0.1
        longest_gap: int = 100  # steps
        with_history: float = 0.6  # the share of examples that show their motion, if the model has a history
        shifts: tuple[float, float] = (0.02, 2.0)  # the first and the largest, in deviations of the latents
        enough: float = 0.1  # the shift at which a prior of targets ends early, since its smoother would overtrust it
        overfit: float = 0.5  # of what held-out episodes have gained, by which they may lag before the shift grows
        observations: float = 4  # that a chunk counts as, since its actions are far from independent

    def __init__(
        self,
        settings: Settings,
        latent: int,
        chunk: int,
        width: int,
        depth: int,
        sees_motion: bool = False,
        waves: int = 0,
        targets: int = 0,
        shift: float = 0.0,
    ) -> None:
        super().__init__(
            settings,
            latent=latent,
            chunk=chunk,
            width=width,
            depth=depth,
            sees_motion=sees_motion,
            waves=waves,
            targets=targets,
            shift=shift,
        )
        self.sees_motion, self.waves = sees_motion, Waves(latent, waves)
        self.hidden = ResidualMLP(
            self.waves.width + 2 * latent + 3 + sees_motion * (latent + 1),
            width,
            depth,
            settings.modes * (2 * chunk + 1 + bool(targets) * (chunk + 2 * targets)),
        )

        self.targets = targets  # the width of an action, if any of it is a target
        if targets:
            self.smoother = ResidualMLP(3 * targets, settings.smoother, 1, 3 * chunk)
            self.register_buffer("gearing", torch.zeros(targets))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self:
        head = cls(
            settings,
            model.config.latent,
            model.config.chunk,
            settings.width,
            settings.depth,
            model.has_momentum,
            min(settings.waves, len(table) // settings.frames_per_wave),
            model.config.action_width * model.codec.has_targets,
        )
        if head.targets:
            step, leads = model.codec.step, model.predictor.leads
            units = step.index_copy(0, leads.followed, step[leads.followed] * leads.gain * leads.scale)
            head.gearing = units.reciprocal().where(step > 0, 0)
        head = copy.deepcopy(fitting.previous.get(cls) or head).requires_grad_()
        objective = PriorObjective(head, model, table, fitting.held)
        if cls in fitting.previous:  # An update holds out episodes that this head has seen.
            objective.shift.fill_(fitting.previous[cls].shape["shift"])
            objective.adapts = False
        fitting.train(objective)
        head.shape["shift"] = float(objective.shift)
        head.figures = {"prior_shift": head.shape["shift"]}
        return head

    def hot_layers(self) -> nn.Module:
        return self.hidden

    def motion(self, model: LatentModel, latents: Latent, change: Latent, last: Tensor, before: Tensor) -> Tensor:
        """Give what it reads of how the robot moves now. That which is not known is NaN.

        `change` is the latent's over the last chunk. `last` is the normalised command in force, and `before` the one
        before it, of which only targets are read.
        """
        parts = [change.nan_to_num(0), change[..., :1].isfinite()] if self.sees_motion else [change[..., :0]]
        if self.targets:
            last = last.expand(*change.shape[:-1], -1)
            leads = model.predictor.leads(latents, last.tile(model.action_block))[..., : self.targets]
            parts += [leads, (last - before) / model.codec.step]
        return torch.cat(parts, -1)

    def motion_in(self, model: LatentModel, state: State, last: Tensor) -> Tensor:
        return self.motion(model, state.summary, state.change, last, state.command(model.config.action_width, 2))

    def forward(
        self, latents: Latent, goals: Latent, steps: Float[Tensor, "*batch"], motion: Tensor, block: int
    ) -> Mixture:
        """Give the chunk that heads for a goal which is `steps` away.

        Targets keep one pace until the goal is near, since a few episodes give too rough an estimate of the `steps`.
        They come to rest on arrival, although the log may never have.
        """
        allowed = steps.clamp(block, max(block, self.settings.pace) if self.targets else None)
        weights, centres, scales = self.mixtures(latents, goals, allowed, motion)[0]
        if self.targets:
            left = steps[..., None] - torch.arange(block, device=steps.device)
            shares = (left / self.settings.braking).clamp(0, 1)[..., None].where(self.gearing > 0, 1)
            centres = centres * shares.flatten(-2)[..., None, :]
        return weights, centres, scales

    def mixtures(self, latents: Latent, goals: Latent, steps: Tensor, motion: Tensor) -> tuple[Mixture, Mixture | None]:
        """With targets, also give the network's own guess at their leads, now and after each step of the chunk."""
        latents, goals, motion = (x.expand(*steps.shape, -1) for x in (latents, goals, motion))
        motion, commands = motion.tensor_split([motion.shape[-1] - 2 * self.targets], -1)
        steps, chunk = steps.clamp(1, self.settings.longest_gap), self.shape["chunk"]
        time = torch.stack([steps / 25 - 2, steps.log() - 3, 5 / steps.clamp_min(2)], -1)
        outputs = self.hidden(torch.cat([self.waves(latents), goals, goals - latents, time, motion], -1)).float()
        outputs = outputs.unflatten(-1, (self.settings.modes, -1))
        weights, centres = outputs[..., 0].log_softmax(-1), outputs[..., 1 : 1 + chunk + self.targets]
        scales = F.softplus(outputs[..., 1 + chunk + self.targets :]) + self.settings.least_spread
        if not self.targets:
            return (weights, centres, scales), None
        centres, is_target = centres.unflatten(-1, (-1, self.targets)), self.gearing > 0
        now, changes = centres[..., :1, :], centres[..., 1:, :]
        later = torch.where(is_target, now + changes.cumsum(-2) / self.gearing.clamp_min(1e-12), changes)
        lead, speed = commands.chunk(2, -1)
        known = torch.cat([lead, speed.nan_to_num(0, 0, 0), speed.isfinite()], -1).clamp(-8, 8)
        onward, gate, pull = self.smoother(known).float().unflatten(-1, (3, 1, -1, self.targets)).unbind(-4)
        smoothed = onward + (1 + gate) * changes.detach() + pull * (now.detach() - lead[..., None, None, :])
        told = torch.where(is_target, smoothed, changes.detach()).flatten(-2)
        own = weights, torch.cat([now, later], -2).flatten(-2), scales[..., chunk:]
        return (weights.detach(), told, scales[..., :chunk]), own

    def misfit(self, mixture: Mixture, values: Tensor, excess: bool = False) -> Float[Tensor, "*batch"]:
        """Give the negative log-likelihood per value, up to a constant. `excess` takes off the likeliest mode's own."""
        (weights, centres, scales), count = mixture, self.settings.observations
        peaks = weights - count * scales.log().mean(-1)
        fits = (peaks - count * ((values[..., None, :] - centres) / scales).abs().mean(-1)).logsumexp(-1)
        if excess:
            return (peaks.take_along_dim(weights.argmax(-1, keepdim=True), -1)[..., 0] - fits).relu() / count
        return -fits / count

    def loss(self, latents: Tensor, goals: Tensor, steps: Tensor, motion: Tensor, chunks: Tensor) -> Tensor:
        told, own = self.mixtures(latents, goals, steps, motion)
        if own is None:
            return self.misfit(told, chunks)
        lead, changes = motion[:, None, -2 * self.targets : -self.targets], chunks.unflatten(1, (-1, self.targets))
        later = torch.where(self.gearing > 0, lead + changes.cumsum(1) / self.gearing.clamp_min(1e-12), changes)
        leads = torch.cat([lead * (self.gearing > 0), later], 1).flatten(1)
        weights, centres, scales = told  # The smoother must not count on knowing which mode came true.
        misses = (((chunks[:, None] - centres) / scales).square() / 2 + scales.log()).mean(-1)
        return self.misfit(own, leads) + (weights.exp() * misses).sum(-1) / 4


class PriorObjective(GoalObjective):
    """Each latent and its goal are moved by one random shift, so that a few episodes cannot be learned by heart.

    The shifts grow while held-out episodes lag behind the training ones, so with plenty of data there are none.
    """

    def __init__(self, head: ActionPrior, model: LatentModel, table: LatentTable, held: LatentTable) -> None:
        super().__init__(head, table)
        if not table.latents.is_cuda:
            self.batch = min(self.batch, max(1, self.settings.batch_values // model.config.chunk))
        self.held, self.motion = held, partial(head.motion, model)
        self.starts = {each: each.acted_starts(1) for each in (table, held)}
        self.spreads = table.latents[:: len(table) // 10_000 + 1].std(0)
        self.shift, self.adapts = self.spreads.new_zeros(()), True
        self.untrained = self._measured(held, 0).mean()

    def forward(self) -> Losses:
        return {"likelihood": self._misfits(self.table, self.shift).mean()}

    def pause(self) -> None:
        if not self.adapts:
            return
        seen, unseen = self._measured(self.table, self.shift), self._measured(self.held, 0)
        lag = unseen.mean() - seen.mean() - self.settings.overfit * (self.untrained - unseen.mean()).relu()
        error = ((unseen.var() + seen.var()) / self.batch + 1e-12).sqrt()
        least, most = self.settings.shifts
        self.shift.copy_(((self.shift + least) * (0.4 * (lag / error - 1).clamp(-1, 1)).exp() - least).clamp(0, most))
        self.has_overfitted = bool(self.head.targets and self.shift > self.settings.enough)

    @torch.no_grad()
    def _measured(self, table: LatentTable, shift: Tensor | float) -> Float[Tensor, "n"]:
        """A rare mishap that no prior could foresee does not count for more than an ordinary miss."""
        with autocast(self.shift.device):
            return self._misfits(table, shift).clamp_max(2)

    def _misfits(self, table: LatentTable, shift: Tensor | float) -> Float[Tensor, "n"]:
        rows = draw(self.starts[table], self.batch)
        room = (table.last[rows] - rows).clamp_max(self.settings.longest_gap) - table.block + 1
        gaps = table.block + (room * torch.rand_like(room, dtype=torch.float32) ** 1.5).long().minimum(room - 1)
        latents, change = self.sources(rows, table), table.change(rows, self.settings.with_history)
        last, before = (table.command(rows, back) for back in (1, 2))
        motion = self.motion(table.latents[rows], change, last, before.where(change[:, :1].isfinite(), torch.nan))
        chunks = table.codec.to_changes(table.chunks(rows)[:, None], last)[:, 0]
        offsets = shift * self.spreads * torch.randn_like(latents)
        goals = table.goals[rows + gaps] + offsets
        return self.head.loss(latents + offsets, goals, gaps.float(), motion, chunks)
