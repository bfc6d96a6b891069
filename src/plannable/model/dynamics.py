"""The state of the world model, the one predictor that carries it forward, and the one rollout.

The predictor is a causal transformer that is conditioned on actions by AdaLN-zero (Peebles and Xie, 2023). With no
attention it is a residual MLP, which is told of the motion that led to its frame.
Tensors are time-major inside, so a window is a contiguous slice. A rollout computes each action's
modulations once, caches keys and values until the window slides (positions are absolute, so the
cache is then void), and in the last block computes only the token that it needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.layers import Latent, Projector, Trajectory, Waves, mlp
from plannable.model.recipe import PredictorConfig

Tokens = Float[Tensor, "time *batch width"]
Perturb = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From a latent, an action chunk and the predicted next latent, the latent to carry on from."""


@dataclass(frozen=True)
class State:
    """What the model knows at one moment, history included.

    Only the dynamics look inside. Heads, tasks and planners read `summary`, and pass the rest along unopened.
    """

    latents: Float[Tensor, "*batch frames latent"]  # oldest first, one chunk apart
    actions: Float[Tensor, "*batch frames-1 chunk"]  # the normalised chunks between them

    @property
    def latent(self) -> Latent:
        """The latest frame's latent, which is also how that frame is embedded as a goal."""
        return self.latents[..., -1, :]

    @property
    def summary(self) -> Latent:
        """The one vector that heads read. A rollout gives the same for each state that it passes."""
        return self.latent

    @property
    def change(self) -> Latent:
        """That of the latent over the last chunk, or NaN if there was none."""
        return self.latent - (self.latents[..., -2, :] if self.latents.shape[-2] > 1 else torch.nan)

    def command(self, width: int, back: int = 1) -> Float[Tensor, "*batch width"]:
        """Give the normalised action of so many steps ago, or NaN if the history is shorter."""
        steps = self.actions.flatten(-2).unflatten(-1, (-1, width))
        return steps[..., -back, :] if steps.shape[-2] >= back else steps.new_full((*self.batch, width), torch.nan)

    def motion(self, history: int) -> Float[Tensor, "*batch (history-1)*(latent+chunk+1)"]:
        """Give each past change of the latent with its chunk and a 1, latest first, and zeros where unknown."""
        changes = self.latents.diff(dim=-2)
        known = torch.cat([changes, self.actions.nan_to_num(0), torch.ones_like(changes[..., :1])], -1).flip(-2)
        return F.pad(known, (0, 0, 0, history - 1 - known.shape[-2])).flatten(-2)

    @property
    def batch(self) -> torch.Size:
        return self.latents.shape[:-2]

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """The state as planners and CUDA graphs take it. `State(*tensors)` restores it."""
        return self.latents, self.actions

    def map(self, change: Callable[..., Tensor], *others: "State") -> "State":
        """Apply a function that touches only the batch axes, to this state or together with `others`."""
        return State(*map(change, self.tensors, *(other.tensors for other in others), strict=True))

    def __getitem__(self, index: Tensor | slice | int) -> "State":
        return self.map(lambda x: x[index])

    def unsqueeze(self, count: int = 1) -> "State":
        """Add `count` batch axes at the end, which broadcast over candidates."""
        return self.map(lambda x: x[(..., *[None] * count, slice(None), slice(None))])

    def after(self, chunk: Float[Tensor, "*batch chunk"], latent: Latent, history: int) -> "State":
        """Return the state one chunk later, with at most `history` frames."""
        longer = State(join_time(self.latents, latent[..., None, :]), join_time(self.actions, chunk[..., None, :]))
        return longer.map(lambda x: x[..., max(0, self.latents.shape[-2] + 1 - history) :, :])

    def path(self, rollout: Trajectory) -> Float[Tensor, "*batch chunks+1 latent"]:
        """Put the summary of this state before those of a rollout from it."""
        return join_time(self.unsqueeze(rollout.ndim - self.latents.ndim).summary[..., None, :], rollout)


def motion_width(latent: int, chunk: int, history: int) -> int:
    return (history - 1) * (latent + chunk + 1)


def join_time(*parts: Float[Tensor, "*#batch time width"]) -> Float[Tensor, "*batch total width"]:
    batch = np.broadcast_shapes(*(part.shape[:-2] for part in parts))  # torch's own is far slower
    return torch.cat([part.expand(*batch, -1, -1) for part in parts], -2)


def modulate(
    x: Tokens, branch: Tokens | None, gate: Tokens | None, shift: Tokens, scale: Tokens
) -> tuple[Tokens, Tokens]:
    """Add the last sub-block's gated output to the stream, and return that and the next one's input."""
    if branch is not None and gate is not None:
        x = torch.addcmul(x, gate, branch)
    modulated = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)
    return x, F.layer_norm(modulated, x.shape[-1:]).to(shift.dtype)


def settle(x: Tokens, branch: Tokens, gate: Tokens) -> Tokens:
    """Give the head's input, after the last sub-block."""
    return F.layer_norm(torch.addcmul(x, gate, branch), x.shape[-1:]).to(gate.dtype)


def attend(tokens: Sequence[Float[Tensor, "*batch 3 heads head"]], queries: int, dropout: float) -> Tokens:
    """Causal attention for the last `queries` tokens.

    Over so few, elementwise operations beat any attention kernel, and unrolled they compile into one.
    """
    outputs = []
    for position in range(len(tokens) - queries, len(tokens)):
        query, seen = tokens[position][..., 0, :, :], tokens[: position + 1]
        if position == 0 and not dropout:
            outputs.append(seen[0][..., 2, :, :])
            continue
        scores = [(query * token[..., 1, :, :]).sum(-1, keepdim=True).float() for token in seen]
        top = reduce(torch.maximum, scores).detach()
        shares = [((score - top) * query.shape[-1] ** -0.5).exp() for score in scores]
        total = reduce(torch.add, shares)
        weights = [F.dropout(share / total, dropout, dropout > 0).to(query.dtype) for share in shares]
        mixed = weights[0] * seen[0][..., 2, :, :]
        for weight, token in zip(weights[1:], seen[1:], strict=True):
            mixed = torch.addcmul(mixed, weight, token[..., 2, :, :])
        outputs.append(mixed)
    return (torch.stack(outputs) if queries > 1 else outputs[0][None]).flatten(-2)


class Affine(nn.Module):
    """The learned part of a LayerNorm, kept apart so that inference can fold it into the next layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, x, self.weight)


class Block(nn.Module):
    def __init__(self, config: PredictorConfig) -> None:
        super().__init__()
        width, inner = config.width, config.heads * config.head_width
        if config.heads:
            self.qkv = nn.Sequential(Affine(width), nn.Linear(width, 3 * inner, bias=False))
            self.out = nn.Sequential(nn.Linear(inner, width), nn.Dropout(config.dropout))
        self.mlp = nn.Sequential(
            Affine(width),
            nn.Linear(width, config.hidden),
            nn.GELU(),
            nn.Dropout(config.dropout),
            nn.Linear(config.hidden, width),
            nn.Dropout(config.dropout),
        )


class Leads(nn.Module):
    """Restates absolute targets as how far each lies ahead of its sensor, which is what moves a robot.

    That is a tiny part of a target's range, so a network that had to subtract the two would learn little of it.
    """

    followed: Tensor
    gain: Tensor  # from a normalised action to the unit of its reading in the latent
    centre: Tensor
    scale: Tensor

    def __init__(self, followed: Sequence[int], block: int) -> None:
        super().__init__()
        self.block = block
        self.register_buffer("followed", torch.tensor(followed, dtype=torch.long), persistent=False)
        for name, value in (("gain", 1.0), ("centre", 0.0), ("scale", 1.0)):
            self.register_buffer(name, torch.full((len(followed),), value), persistent=bool(followed))

    def adapt(self, readings: Float[Tensor, "n followed"], chunks: Float[Tensor, "n chunk"], gain: Tensor) -> None:
        self.gain.copy_(gain), self.centre.zero_(), self.scale.fill_(1)
        deviation, centre = torch.std_mean(self.of(readings, chunks.unflatten(-1, (self.block, -1))), (0, 1))
        self.centre.copy_(centre), self.scale.copy_(1 / deviation.clamp_min(0.01))

    def of(self, latents: Latent, actions: Float[Tensor, "*batch steps action"]) -> Tensor:
        readings = latents[..., None, : len(self.followed)] + self.centre
        return (actions[..., self.followed] * self.gain - readings) * self.scale

    def forward(self, latents: Latent, chunks: Float[Tensor, "*batch chunk"]) -> Float[Tensor, "*batch chunk"]:
        if not len(self.followed):
            return chunks
        steps = chunks.unflatten(-1, (self.block, -1))
        return steps.index_copy(-1, self.followed, self.of(latents, steps)).flatten(-2)


class Predictor(nn.Module):
    def __init__(self, latent: int, chunk: int, config: PredictorConfig, block: int = 1) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.position = nn.Parameter(0.02 * torch.randn(config.history if config.heads else 1, latent))
        self.leads, self.waves = Leads(config.followed, block), Waves(latent, config.waves)
        self.embed = nn.Linear(self.waves.width, width) if self.waves.width != width else nn.Identity()
        recalls = config.history > 1 and not config.heads
        self.recall = nn.Linear(motion_width(latent, chunk, config.history), width, bias=False) if recalls else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        # Shift, scale and gate for each sub-block in turn. They start at zero: AdaLN-zero.
        outputs = config.depth * (6 if config.heads else 3) * width
        self.condition = mlp(chunk + config.null_action, config.action_hidden, width, outputs)
        for parameter in self.condition[-1].parameters():
            nn.init.zeros_(parameter)
        head = Projector(width, config.projector, latent) if config.projector else nn.Linear(width, latent)
        self.head = nn.Sequential(Affine(width), head)
        self.modulate, self.attend, self.settle = modulate, attend, settle  # which the optimised copy may compile

    def forward(
        self, latents: Float[Tensor, "*batch time latent"], actions: Float[Tensor, "*batch time chunk"]
    ) -> Float[Tensor, "*batch time latent"]:
        """Give the successor of every frame of one window, each from the frames up to it."""
        actions = self.leads(latents, actions)
        modulations = self._modulations(actions.movedim(-2, 0))
        if self.recall is not None:
            states = (State(latents[..., : t + 1, :], actions[..., :t, :]) for t in range(latents.shape[-2]))
            motions = torch.stack([state.motion(self.config.history) for state in states])
            return self._run(latents.movedim(-2, 0), modulations, self._no_cache(), False, motions).movedim(0, -2)
        return self._run(latents.movedim(-2, 0), modulations, self._no_cache(), last_only=False).movedim(0, -2)

    def rollout(
        self,
        latents: Float[Tensor, "*#batch frames latent"],
        actions: Float[Tensor, "*batch frames-1+chunks chunk"],
        perturb: Perturb | None = None,
    ) -> Trajectory:
        """Predict open-loop from the known frames. The first `frames - 1` actions lie between those."""
        known, actions = latents.shape[-2], actions.movedim(-2, 0)
        frames = list(latents.expand(*actions.shape[1:-1], -1, -1).unbind(-2))
        chunks, singles = list(actions.unbind(0)), list[Tensor]()
        if not self.config.followed:  # Otherwise each depends on its frame.
            singles += self._modulations(actions).split(1)  # unlike slices, these share one gradient buffer
        cache, start = self._no_cache(), 0
        for end in range(known, len(actions) + 1):
            for time in range(len(singles), end):
                chunks[time] = self.leads(frames[time], chunks[time])
                singles.append(self._modulations(chunks[time])[None])
            motion = None
            if self.recall is not None:
                first = max(0, end - self.config.history)
                past = State(torch.stack(frames[first:end], -2), torch.stack(chunks[first:end], -2)[..., :-1, :])
                start, motion = end - 1, past.motion(self.config.history)
            elif end > self.config.history:
                cache, start = self._no_cache(), end - self.config.history
            if end - start == 1:
                window = frames[start][None], singles[start]
            else:
                window = torch.stack(frames[start:end]), torch.cat(singles[start:end])
            predicted = self._run(*window, cache, True, motion).squeeze(0)
            frames.append(perturb(frames[-1], actions[end - 1], predicted) if perturb else predicted)
            start = end
        return torch.stack(frames[known:], -2)

    def without_history(self) -> PredictorConfig:
        """Remove the input of the motion, and return the configuration that is left."""
        self.config, self.recall = replace(self.config, history=1), None
        return self.config

    def _modulations(self, actions: Float[Tensor, "*batch chunk"]) -> Tensor:
        """A chunk of NaN is the null action. It has an input of its own, whose weights are its token."""
        if self.config.null_action:
            actions = torch.cat([actions.nan_to_num(0), actions[..., :1].isnan().to(actions.dtype)], -1)
        return self.condition(actions)

    def _no_cache(self) -> list[list[Tensor]]:
        return [[] for _ in self.blocks]

    def _run(
        self,
        frames: Tokens,
        modulations: Tensor,
        cache: list[list[Tensor]],
        last_only: bool,
        motion: Tensor | None = None,
    ) -> Tokens:
        """Pass the frames that follow those in `cache` through the blocks, and add them to it."""
        config, offset = self.config, len(cache[0])
        position = self.position[offset : offset + len(frames)]
        x = self.embed(self.waves(frames + position.reshape(len(position), *[1] * (frames.ndim - 2), -1)))
        x = x if self.recall is None else x + self.recall(motion)
        parts = list(modulations.split(config.width, -1))
        branch = gate = None
        for block, tokens in zip(self.blocks, cache, strict=True):
            assert isinstance(block, Block)
            if config.heads:
                x, normed = self.modulate(x, branch, gate, parts.pop(0), parts.pop(0))
                tokens.extend(block.qkv(normed).unflatten(-1, (3, config.heads, -1)).unbind(0))
                if last_only and tokens is cache[-1]:
                    x, parts = x[-1:], [part[-1:] for part in parts]
                mixed = self.attend(tokens, len(x), config.dropout if self.training else 0.0)
                branch, gate = block.out(mixed), parts.pop(0)
            x, normed = self.modulate(x, branch, gate, parts.pop(0), parts.pop(0))
            branch, gate = block.mlp(normed), parts.pop(0)
        assert branch is not None and gate is not None
        predicted = self.head(self.settle(x, branch, gate)).to(frames.dtype)
        return predicted if config.projector else (frames if len(x) == len(frames) else frames[-1:]) + predicted
