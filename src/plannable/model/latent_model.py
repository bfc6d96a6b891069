"""The networks of a world model, which are tensor in, tensor out and check nothing, and its codec of actions."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from plannable.data.corpus import Corpus
from plannable.data.episode import ActionSpace
from plannable.model.dynamics import Perturb, Predictor, State, join_time
from plannable.model.encoders.base import ObservationEncoder
from plannable.model.layers import Chunks, Latent, Trajectory
from plannable.model.recipe import ModelConfig, Recipe, changed
from plannable.runtime.errors import PlannableError, require

ACTIVE, MOST_IDLE = 0.7, 30.0  # of the most active target's movement within episodes; the largest factor


class ActionCodec(nn.Module):
    """Continuous actions are z-scored per dimension, and discrete ones are one-hot.

    Absolute targets can also be restated as changes from the last command, each over its typical size.
    """

    low: Tensor
    high: Tensor
    mean: Tensor
    std: Tensor
    step: Tensor  # the typical change of a normalised target, and 0 for any other value

    def __init__(
        self, space: ActionSpace, mean: list[float], std: list[float], block: int, step: list[float] | None = None
    ) -> None:
        super().__init__()
        self.space, self.block, self.has_targets = space, block, any(step or ())
        for name, values in {
            "low": space.low,
            "high": space.high,
            "mean": mean,
            "std": std,
            "step": step or [0] * len(std),
        }.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    @classmethod
    def from_corpus(cls, corpus: Corpus, block: int) -> "ActionCodec":
        """A dimension that never moves in the data is pinned, since nothing is known of moving it."""
        sample, space = corpus.acted().at_most(2_000_000), corpus.action_space
        rows = np.delete(sample.rows(), sample.lengths.cumsum() - 1)  # without each episode's padding
        actions = sample.actions.take(rows).astype(np.float64)
        moves = np.ptp(actions, axis=0) > 0
        if not space.choices:
            low, high = (tuple(np.where(moves, bound, actions[0]).tolist()) for bound in (space.low, space.high))
            space = ActionSpace(low, high)
        mean = np.where(moves, actions.mean(0), actions[0])
        std = np.where(moves, actions.std(0), 1)
        is_target = np.array([x.kind == "absolute" for x in corpus.schema.actions] or False)
        std = std * _idleness(np.split(actions, (sample.lengths - 1).cumsum()[:-1]), std, is_target & moves)
        changes = np.diff(actions, axis=0)[np.diff(rows) == 1] / std
        step = np.sqrt(np.square(changes).sum(0) / max(len(changes), 1)) * is_target
        return cls(space, mean.tolist(), std.tolist(), block, step.tolist())

    @classmethod
    def from_json(cls, content: Mapping[str, Any], block: int) -> "ActionCodec":
        return cls(ActionSpace.from_json(content), content["mean"], content["std"], block, content.get("step"))

    def to_json(self) -> dict[str, Any]:
        return asdict(self.space) | {name: getattr(self, name).tolist() for name in ("mean", "std", "step")}

    def bounds(self) -> tuple[Float[Tensor, "width"], Float[Tensor, "width"]]:
        """Give those of one normalised action."""
        if self.space.choices:
            return self.low.new_zeros(self.space.choices), self.low.new_ones(self.space.choices)
        return (self.low - self.mean) / self.std, (self.high - self.mean) / self.std

    def normalised(self, raw: Float[Tensor, "*batch action"]) -> Float[Tensor, "*batch width"]:
        choices = self.space.choices
        return F.one_hot(raw[..., 0].long(), choices).float() if choices else (raw - self.mean) / self.std

    def to_chunks(self, raw: Float[Tensor, "*batch steps action"]) -> Chunks:
        return self.normalised(raw).reshape(*raw.shape[:-2], raw.shape[-2] // self.block, self.block * self.space.width)

    def to_raw(self, chunks: Chunks) -> Float[Tensor, "*batch steps action"]:
        values = chunks.unflatten(-1, (self.block, -1)).flatten(-3, -2)
        if self.space.choices:
            return values.argmax(-1, keepdim=True).float()
        return torch.addcmul(self.mean, values, self.std).clamp(self.low, self.high)

    def to_changes(self, chunks: Chunks, last: Float[Tensor, "*#batch action"]) -> Chunks:
        """Restate the targets of normalised chunks, which follow the normalised action `last`."""
        if not self.has_targets:
            return chunks
        steps = chunks.flatten(-2).unflatten(-1, (-1, len(self.step)))
        changes = steps.diff(dim=-2, prepend=last[..., None, :].expand_as(steps[..., :1, :]))
        return torch.where(self.step > 0, changes / self.step.clamp_min(1e-12), steps).view_as(chunks)

    def from_changes(self, changes: Chunks, last: Float[Tensor, "*#batch action"]) -> Chunks:
        """Undo `to_changes`. Targets go no further out of their bounds than `last` is."""
        if not self.has_targets:
            return changes
        steps, last = changes.flatten(-2).unflatten(-1, (-1, len(self.step))), last[..., None, :]
        low, high = self.bounds()
        targets = torch.addcmul(last, steps.cumsum(-2), self.step).clamp(low.minimum(last), high.maximum(last))
        return torch.where(self.step > 0, targets, steps).view_as(changes)


def _idleness(episodes: list[np.ndarray], std: np.ndarray, is_target: np.ndarray) -> Float[np.ndarray, "action"]:
    """Give the factor by which each target's unit grows if it varies between episodes rather than within them.

    An idle arm rests a little elsewhere on another day. Measured by its own deviation, that would be a new world.
    """
    shares = np.sqrt(np.mean([x.var(0) for x in episodes if len(x)], 0)) / std
    relative = shares / (shares[is_target].max(initial=0) + 1e-12)
    return np.where(is_target, np.clip((ACTIVE / (relative + 1e-12)) ** 2, 1, MOST_IDLE), 1)


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except TypeError, ValueError:
        raise PlannableError(f"The {name} must be an array of numbers, not {type(values).__name__}.") from None


def checked_actions(actions: Any, space: ActionSpace, block: int) -> Float[Tensor, "*batch steps action"]:
    """Give whole chunks of raw actions. Discrete ones may come as bare indices."""
    values = as_tensor(actions, "actions").float()
    if space.choices and (values.ndim == 1 or values.shape[-1:] != (1,)):
        values = values[..., None]
    width = len(space.low)
    require(
        values.ndim >= 2 and values.shape[-1] == width and values.numel() and values.shape[-2] % block == 0,
        f"Actions must have the shape (chunks * {block}, {width}), but have {tuple(values.shape)}.",
    )
    require(values.isfinite().all(), "The actions hold NaN or infinity.")
    if space.choices:
        known = torch.isin(values, torch.arange(space.choices).to(values))
        require(known.all(), f"Discrete actions must be whole numbers from 0 to {space.choices - 1}.")
    return values


def check_broadcast(state: torch.Size, other: torch.Size, name: str) -> None:
    """A state's batch axes come first, and further axes of `other` are alternatives for each state."""
    require(
        all(a == b or 1 in (a, b) for a, b in zip(state, other, strict=False)),
        f"The state has the batch shape {tuple(state)}, which does not lead that of the {name}, {tuple(other)}.",
    )


class LatentModel(nn.Module):
    def __init__(
        self, config: ModelConfig, codec: ActionCodec | None, encoder: Any = None, predictor: Any = None
    ) -> None:
        """`encoder` and `predictor` are for `wrap`. Otherwise both are built from the configuration."""
        super().__init__()
        self.config, self.recipe, self.is_wrapped = config, Recipe.around(config), encoder is not None
        self.encoder: ObservationEncoder = encoder or ObservationEncoder(config)
        self.predictor: Predictor = predictor or Predictor(
            config.latent, config.chunk, config.predictor, config.action_block
        )
        self.action_codec = codec  # which an imported checkpoint lacks until `fit`

    @property
    def device(self) -> torch.device:
        return self.predictor.position.device

    @property
    def action_block(self) -> int:
        return self.config.action_block

    @property
    def has_momentum(self) -> bool:
        """Whether the way to a goal depends on the present motion. A robot that follows targets can stop anywhere."""
        return self.config.predictor.history > 1 and not self.codec.has_targets

    @property
    def has_heavy_encoder(self) -> bool:
        return any(encoder.is_heavy for encoder in self.encoder.named.values())

    @property
    def codec(self) -> ActionCodec:
        if self.action_codec is not None:
            return self.action_codec
        if self.config.predictor.null_action:
            raise PlannableError(
                "This model was trained on passive episodes alone, so it cannot take actions or plan. "
                "Train on them together with episodes that have actions."
            )
        raise PlannableError(
            "This imported checkpoint does not know how its actions were normalised, so it cannot take "
            "actions or plan. Run `plannable fit MODEL DATA` with the data that it was trained on."
        )

    def drop_history(self) -> None:
        """Predict from one frame from now on, as it did wherever no earlier one was known."""
        predictor = self.predictor.without_history()
        self.config = replace(self.config, predictor=predictor)
        self.recipe = changed(self.recipe, {"model": {"predictor": {"history": 1}}})

    def fingerprint(self) -> str:
        """Name the encoder's weights, and so the meaning of a latent."""
        digest = hashlib.sha256()
        for tensor in self.encoder.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    @torch.no_grad()
    def prepare(self, flat: Mapping[str, Tensor]) -> list[Tensor]:
        """Turn a checked observation into the encoder's inputs. A missing modality becomes an empty tensor."""
        return [
            (encoder.prepare(flat[name].cpu()) if name in flat else torch.empty(0)).to(self.device)
            for name, encoder in self.encoder.named.items()
        ]

    def without_novelty(self, latents: Latent) -> Latent:
        """Give the states that the encoder took the observations for, however unusual those were."""
        return F.pad(latents[..., :-1], (0, 1)) if self.config.novelty else latents

    def begin(self, latent: Latent) -> State:
        """Make the state of one frame with no history."""
        return State(latent[..., None, :], latent.new_zeros(*latent.shape[:-1], 0, self.config.chunk))

    def advance(self, state: State, chunk: Float[Tensor, "*batch chunk"], latent: Tensor | None = None) -> State:
        """Return the state after a chunk, which led to `latent` or else to its own prediction."""
        latent = self.predict(state, chunk[..., None, :])[..., 0, :] if latent is None else latent
        return state.after(chunk, latent, self.config.predictor.history)

    def predict(self, state: State, chunks: Chunks, perturb: Perturb | None = None) -> Trajectory:
        """Make the bare, differentiable prediction, with no limit and no refusal."""
        state = state.unsqueeze(max(0, chunks.ndim - state.latents.ndim))
        return self.predictor.rollout(state.latents, join_time(state.actions, chunks), perturb)

    def last_error(self, path: State) -> Float[Tensor, "*batch"]:
        """Measure the squared error over the last chunk of a path, whose earlier frames are its history."""
        predicted = self.predictor.rollout(path.latents[..., :-1, :], path.actions)[..., -1, :]
        return (predicted - path.latent).square().mean(-1)
