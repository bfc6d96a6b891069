"""The world model as users see it: raw observations and raw actions in, latents out."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, UInt8
from torch import Tensor, nn

from plannable.data.corpus import Corpus
from plannable.model.actions import ActionCodec
from plannable.model.config import MAX_CHUNKS, ModelConfig
from plannable.model.decoder import Forecast, Readings, SensorDecoder
from plannable.model.encoders import Encoder
from plannable.model.inputs import Observation, check_broadcast, checked_actions, checked_observation
from plannable.model.memory import Recollection
from plannable.model.noise import RANK
from plannable.model.predictor import Perturb, Predictor
from plannable.model.rollouts import Predicate, Rollout, Trace
from plannable.model.state import State, join_time
from plannable.model.tree import MAX_NODES, Propose, Tree, grow
from plannable.runtime.errors import require, require_positive

Goal = Predicate | State | Observation | None


class WorldModel(nn.Module):
    def __init__(
        self, config: ModelConfig, codec: ActionCodec | None, encoder: Any = None, predictor: Any = None
    ) -> None:
        """`encoder` and `predictor` are for `wrap`. Otherwise both are built from the configuration."""
        super().__init__()
        self.config = config
        self.encoder: Encoder = encoder or Encoder(config)
        self.predictor: Predictor = predictor or Predictor(config.latent, config.chunk, config.predictor)
        self.action_codec = codec  # which an imported checkpoint lacks until `fit`
        self.fitted = nn.ModuleDict()  # what `fit` derives from the frozen networks
        self.record: dict[str, Any] = {}  # where the weights come from

    @property
    def action_block(self) -> int:
        return self.config.action_block

    @property
    def device(self) -> torch.device:
        return self.predictor.position.device

    @property
    def codec(self) -> ActionCodec:
        require(
            self.action_codec is not None or not self.config.predictor.null_action,
            "This model was trained on passive episodes alone, so it cannot take actions or plan. "
            "Train on them together with episodes that have actions.",
        )
        require(
            self.action_codec is not None,
            "This imported checkpoint does not know how its actions were normalised, so it cannot take "
            "actions or plan. Run `plannable fit MODEL DATA` with the data that it was trained on.",
        )
        assert self.action_codec is not None
        return self.action_codec

    def adopt_actions(self, corpus: Corpus) -> None:
        """Take the actions' statistics from data, if an imported checkpoint came without them."""
        if self.action_codec is None and not self.config.predictor.null_action:
            self.action_codec = ActionCodec.from_corpus(corpus, self.action_block).to(self.device)

    def fork(self) -> "WorldModel":
        """A copy that shares the networks and the fitted parts, in which any of them can be replaced."""
        fork = copy.copy(self)
        fork._modules, fork.record = (
            {**self._modules, "fitted": nn.ModuleDict(dict(self.fitted.items()))},
            dict(self.record),
        )
        return fork

    def part(self, name: str) -> Any:
        require(name in self.fitted, f"This model has no fitted '{name}'. Run `plannable fit MODEL DATA`.")
        return self.fitted[name]

    @torch.no_grad()
    def prepare(self, flat: Mapping[str, Tensor]) -> list[Tensor]:
        """The encoder's inputs for a checked observation. A missing modality becomes an empty tensor."""
        return [
            (branch.prepare(flat[name].cpu()) if name in flat else torch.empty(0)).to(self.device)
            for name, branch in self.encoder.named.items()
        ]

    @torch.no_grad()
    def encode(self, observation: Observation) -> State:
        flat, batch = checked_observation(observation, self.config)
        blocks = ({name: x[first : first + 256] for name, x in flat.items()} for first in range(0, batch.numel(), 256))
        latents = torch.cat([self.encoder(*self.prepare(block)) for block in blocks]).reshape(*batch, 1, -1)
        return State(latents, latents.new_zeros(*batch, 0, self.config.chunk))

    def observe(self, state: State, actions: Any, observation: Observation) -> State:
        """The state after one chunk of raw `actions` has led to `observation`."""
        return self._extended(state, actions, observation, self.config.predictor.history)

    def _extended(self, state: State, actions: Any, observation: Observation, frames: int) -> State:
        chunks, seen = self.chunks(actions), self.encode(observation)
        require(chunks.shape[-2] == 1, f"observe takes one chunk of {self.action_block} actions at a time.")
        require(
            seen.batch == state.batch and chunks.shape[:-2] in (state.batch, ()),
            f"The state has the batch shape {tuple(state.batch)}, and so must the actions and the observation.",
        )
        return state.after(chunks[..., 0, :], seen.latent, frames)

    def chunks(self, actions: Any) -> Float[Tensor, "*batch chunks chunk"]:
        """Raw actions as the predictor takes them."""
        return self.codec.to_chunks(checked_actions(actions, self.codec.space, self.action_block).to(self.device))

    def predict(
        self, state: State, chunks: Float[Tensor, "*batch chunks chunk"], perturb: Perturb | None = None
    ) -> Float[Tensor, "*batch chunks latent"]:
        """The bare, differentiable prediction, with no limit and no refusal."""
        state = state.unsqueeze(max(0, chunks.ndim - state.latents.ndim))
        return self.predictor.rollout(state.latents, join_time(state.actions, chunks), perturb)

    @torch.no_grad()
    def anticipate(self, state: State, chunks: int = 5) -> Float[Tensor, "*batch chunks latent"]:
        """What tended to follow in the passive episodes: a prediction under the null action."""
        require(self.config.predictor.null_action, "This model saw no passive episodes, so it needs actions.")
        require(0 < chunks <= MAX_CHUNKS, f"chunks must be 1 to {MAX_CHUNKS}, but is {chunks}.")
        return self.predict(state, state.latents.new_full((*state.batch, chunks, self.config.chunk), torch.nan))

    def signals(self, state: State, chunks: Tensor, latents: Tensor) -> Float[Tensor, "*batch chunks signals"]:
        """Each sign of unfamiliarity in the prediction `latents`, before calibration."""
        return self.part("uncertainty").signals(self.part("memory"), self.part("noise"), _path(state, latents), chunks)

    def signal_ratios(self, state: State, chunks: Tensor, latents: Tensor) -> Float[Tensor, "*batch chunks signals"]:
        """Each signal over its limit. The first is that of the observed state."""
        return (self.signals(state, chunks, latents) / self.part("uncertainty").limits).nan_to_num(torch.inf)

    def doubt(
        self, state: State, chunks: Tensor, latents: Tensor, observed: bool = True
    ) -> Float[Tensor, "*batch chunks"]:
        """Epistemic uncertainty over its ceiling. A doubtful chunk taints those after it."""
        return self.signal_ratios(state, chunks, latents)[..., 0 if observed else 1 :].amax(-1).cummax(-1).values

    def is_unfamiliar(self, latents: Float[Tensor, "*batch latent"]) -> Bool[Tensor, "*batch"]:
        """Whether encoded observations lie so far from the data that every rollout from them is refused."""
        uncertainty = self.part("uncertainty")
        actions = latents.new_zeros(*latents.shape[:-1], self.config.action_width)
        return uncertainty.remembered_gaps(self.part("memory"), latents, actions)[..., 0] > uncertainty.ceiling

    def trace(self, state: State, chunks: Float[Tensor, "*batch chunks chunk"], observed: bool = True) -> Trace:
        """Predictions with both uncertainties. `observed` is false for a state that was itself predicted."""
        latents, noise = self.predict(state, chunks), self.part("noise")
        chunks = chunks.expand(*latents.shape[:-1], -1)
        aleatoric = noise.variance(noise(_path(state, latents)[..., :-1, :], chunks))
        return Trace(latents, self.doubt(state, chunks, latents, observed), aleatoric)

    @torch.no_grad()
    def rollout(
        self,
        state: State,
        actions: Any,
        goal: Goal = None,
        constraint: Predicate | None = None,
        *,
        illustrative: bool = False,
    ) -> Rollout:
        """Predict each chunk of raw `actions`, up to the first of a goal, a constraint, a refusal and 16 chunks."""
        chunks = self.chunks(actions)
        check_broadcast(state.batch, chunks.shape[:-2], "actions")
        rollout = self.trace(state, chunks[..., :MAX_CHUNKS, :]).cut(self.reaches(goal), constraint, self.ceiling)
        return replace(rollout, illustrative=self.predict(state, chunks)) if illustrative else rollout

    @torch.no_grad()
    def branch(
        self,
        state: State,
        propose: Propose,
        k: int = 3,
        depth: int = 4,
        goal: Goal = None,
        constraint: Predicate | None = None,
    ) -> Tree:
        """Expand the first `k` proposed chunks at every node. Each branch stops as a rollout would."""
        require_positive(k=k, depth=depth)
        require(not state.batch, "branch grows one tree at a time, from a state with no batch axes.")

        def expand(frontier: State, level: int) -> tuple[Tensor, Trace, State]:
            raw = checked_actions(propose(frontier), self.codec.space, self.action_block).to(self.device)
            require(
                raw.shape[-2] == self.action_block and raw.ndim >= 3 and raw.shape[:-3] in ((), frontier.batch),
                f"For {frontier.batch[0]} states, propose must give (states, options, {self.action_block}, A) "
                f"or (options, {self.action_block}, A), not {tuple(raw.shape)}.",
            )
            raw = raw.expand(*frontier.batch, -1, -1, -1)[:, :k]
            require(
                raw.shape[:2].numel() <= MAX_NODES, f"A level would pass {MAX_NODES:,} nodes. Lower k or the depth."
            )
            chunks = self.codec.to_chunks(raw)
            trace, history = self.trace(frontier, chunks, observed=level == 1), self.config.predictor.history
            return raw, trace, frontier.unsqueeze().after(chunks[..., 0, :], trace.latents[..., 0, :], history)

        return grow(state, expand, depth, self.reaches(goal), constraint, self.ceiling)

    def surprise(self, state: State, actions: Any, observation: Observation) -> Float[Tensor, "*batch"]:
        """Of seeing `observation` after one chunk: s means that one normal transition in 10ˢ misses by as much."""
        return self.surprise_of(self._extended(state, actions, observation, self.config.predictor.history + 1))

    @torch.no_grad()
    def surprise_of(self, path: State) -> Float[Tensor, "*batch"]:
        """Of the last chunk of a path, whose earlier frames are its history."""
        return self.part("surprise")(path.actions.shape[-2], self.last_miss(path))

    def last_error(self, path: State) -> Float[Tensor, "*batch"]:
        predicted = self.predictor.rollout(path.latents[..., :-1, :], path.actions)[..., -1, :]
        return (predicted - path.latent).square().mean(-1)

    def last_miss(self, path: State) -> Float[Tensor, "*batch"]:
        """That error over the noise to be expected there. A floor keeps very quiet places from raising alarms."""
        noise = self.part("noise")
        variance = noise.variance(noise(path.latents[..., -2, :], path.actions[..., -1, :]))
        return self.last_error(path) / (variance + noise.unit.square()) + 1e-12

    def draw_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Float[Tensor, "*shape latent+rank"]:
        return torch.randn(*shape, self.config.latent + RANK, generator=generator, device=self.device)

    def futures(
        self,
        state: State,
        chunks: Float[Tensor, "*batch chunks chunk"],
        normal: Float[Tensor, "*#batch samples chunks latent+rank"],
    ) -> Float[Tensor, "*batch samples chunks latent"]:
        """Sampled trajectories: each chunk's noise is added before the next is predicted."""
        noise, draws = self.part("noise"), iter(normal.unbind(-2))
        return self.predict(
            state.unsqueeze(max(1, chunks.ndim + 1 - state.latents.ndim)),
            chunks[..., None, :, :].expand(*chunks.shape[:-2], normal.shape[-3], -1, -1),
            lambda latent, chunk, predicted: predicted + noise.sample(noise(latent, chunk), next(draws)),
        )

    def decode(self, latents: Float[Tensor, "*batch latent"]) -> Readings:
        """The sensor readings that latents stand for, by modality."""
        return self._decoder.by_name(self._decoder(latents))

    @torch.no_grad()
    def draw(self, latents: Float[Tensor, "*batch latent"]) -> UInt8[np.ndarray, "*batch size size 3"]:
        """The first camera's view of what latents stand for."""
        return self.part("painter")(latents).cpu().numpy()

    @torch.no_grad()
    def forecast(self, state: State, actions: Any, level: float = 0.9, samples: int = 256, seed: int = 0) -> Forecast:
        """Bands that hold the share `level` of each sensor's outcomes, after each chunk."""
        require(0 < level < 1 and samples >= 16, "level must lie between 0 and 1, and samples be at least 16.")
        decoder, rollout = self._decoder, self.rollout(state, actions)
        chunks, generator = self.chunks(actions)[..., :MAX_CHUNKS, :], torch.Generator(self.device).manual_seed(seed)
        futures = self.futures(state, chunks, self.draw_noise((samples, chunks.shape[-2]), generator))
        low, median, high = decoder.bands(futures, level, generator).masked_fill(
            rollout.latents[..., :1].isnan(), torch.nan
        )
        return Forecast(decoder.by_name(low), decoder.by_name(median), decoder.by_name(high), rollout)

    def similar(self, state: State, count: int = 5, chunks: int = 5) -> list[Recollection]:
        """The most similar moments of `count` different remembered episodes, each with the `chunks` that followed."""
        require_positive(count=count, chunks=chunks)
        require(not state.batch, "similar takes one state, with no batch axes.")
        return self.part("memory").similar(state.latent, count, chunks, self.action_block)

    @property
    def ceiling(self) -> float:
        """The epistemic uncertainty above which the model refuses to predict."""
        return float(self.part("uncertainty").ceiling)

    @property
    def _decoder(self) -> SensorDecoder:
        require(self.config.sensors, "This model observes no sensors, so it has no readings to decode.")
        return self.part("decoder")

    def reaches(self, goal: Goal) -> Predicate | None:
        if goal is None or callable(goal):
            return goal
        target = (goal if isinstance(goal, State) else self.encode(goal)).latent

        def reaches(latents: Tensor) -> Tensor:
            aligned = target.reshape(*target.shape[:-1], *[1] * (latents.ndim - target.ndim), -1)
            return (latents - aligned).square().mean(-1) <= self.part("uncertainty").goal_radius

        return reaches

    def fingerprint(self) -> str:
        """Names the encoder's weights, and so the meaning of a latent."""
        digest = hashlib.sha256()
        for tensor in self.encoder.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "model",
            "parameters": sum(p.numel() for net in (self.encoder, self.predictor) for p in net.parameters()),
            "fingerprint": self.fingerprint(),
            "config": asdict(self.config),
            "fitted": list(self.fitted),
            **{key: value for key, value in self.record.items() if key not in ("curve", "train_keys")},
        }


def _path(state: State, latents: Float[Tensor, "*batch chunks latent"]) -> Float[Tensor, "*batch chunks+1 latent"]:
    return join_time(state.unsqueeze(latents.ndim - state.latents.ndim).latents[..., -1:, :], latents)
