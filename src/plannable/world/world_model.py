"""The world model as users see it: raw observations and raw actions in, latents out."""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, UInt8
from torch import Tensor

from plannable.data.corpus import Corpus
from plannable.data.episode import text_to_rows
from plannable.data.observations import Inputs, Observation
from plannable.data.schema import Field, Schema
from plannable.data.store import LISTED_TASKS
from plannable.heads.base import Head, Heads, fit_heads
from plannable.heads.decoder import Readings, SensorDecoder
from plannable.heads.distances import Reach
from plannable.heads.endings import Endings
from plannable.heads.image_decoder import ImageDecoder
from plannable.heads.memory import Memory, Recollection
from plannable.heads.noise import Noise
from plannable.heads.surprise import Surprise
from plannable.heads.uncertainty import Uncertainty
from plannable.model.dynamics import State
from plannable.model.encoders.base import DOUBTFUL
from plannable.model.latent_model import ActionCodec, LatentModel, as_tensor, check_broadcast, checked_actions
from plannable.model.layers import Chunks, Latent, Trajectory
from plannable.model.recipe import MAX_CHUNKS, ModelConfig
from plannable.runtime.errors import require, require_positive
from plannable.world.rollouts import MAX_NODES, Forecast, Predicate, Propose, Rollout, Trace, Tree, grow

FUTURES_AT_ONCE = 2048  # which bounds the memory of a forecast
POOR = 0.75  # of the error of "nothing changes"
Goal = Predicate | State | Observation | None


class WorldModel(LatentModel):
    def __init__(
        self, config: ModelConfig, codec: ActionCodec | None, encoder: Any = None, predictor: Any = None
    ) -> None:
        super().__init__(config, codec, encoder, predictor)
        self.heads = Heads()  # what `fit` derives from the frozen networks
        self.record: dict[str, Any] = {}  # where the weights come from
        self.schema = Schema()  # of the data that it was trained or fitted on

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The heads move between devices with the networks."""
        for head in self.heads:
            head._apply(fn)
        return super()._apply(fn, recurse)

    @property
    def ceiling(self) -> float:
        """The epistemic uncertainty above which the model refuses to predict."""
        return float(self.heads[Uncertainty].ceiling)

    @property
    def inputs(self) -> Inputs:
        config = self.config
        return Inputs(
            config.modalities, {name: config.kind(name) for name in config.modalities}, config.fills, self.schema
        )

    @property
    def is_reliable(self) -> bool:
        """Whether held-out episodes have shown it to predict better than "nothing changes"."""
        return Uncertainty in self.heads and self.record.get("held_out", {}).get("error", 0) < 1

    @property
    def is_doubtful(self) -> bool:
        """Whether held-out episodes showed that it predicts poorly, or that holding still does as well as its agent."""
        figures = self.record.get("held_out", {})
        is_beaten = self.record.get("offline", {}).get("verdict") == "worse"
        return not self.is_reliable or figures.get("error", 0) > POOR or is_beaten

    def adopt_actions(self, corpus: Corpus) -> None:
        """Take the actions' statistics from data, if an imported checkpoint came without them."""
        if self.action_codec is None and not self.config.predictor.null_action:
            self.action_codec = ActionCodec.from_corpus(corpus, self.action_block).to(self.device)

    def fork(self, heads: Heads | None = None) -> "WorldModel":
        """Make a copy that shares the networks, and the heads unless it is given others."""
        fork = copy.copy(self)
        fork._modules, fork.record, fork.heads = dict(self._modules), dict(self.record), heads or self.heads
        return fork

    def with_head(self, kind: type[Head], labels: Any = None) -> "WorldModel":
        """Return this model, or a copy for which that head is fitted on the memory if it lacks it or gets `labels`."""
        if kind in self.heads and labels is None:
            return self
        table = self.heads[Memory].experience().table(self)
        steps = min(self.recipe.fitting.base_steps, self.record.get("fit_steps", math.inf))
        return self.fork(fit_heads(self, table, table.acted, steps, [kind.name], heads=self.heads, labels=labels))

    @torch.no_grad()
    def encode(self, observation: Observation, encoder: Callable[..., Tensor] | None = None) -> State:
        """`encoder` stands in for the model's own, as a captured graph of it does."""
        seen, batch = self.inputs.checked(observation)
        flat = {
            name: as_tensor(text_to_rows(x, name) if name in self.config.text else x, name) for name, x in seen.items()
        }
        blocks = (
            {name: x[first : first + 256] for name, x in flat.items()} for first in range(0, math.prod(batch), 256)
        )
        latents = torch.cat([(encoder or self.encoder)(*self.prepare(block)) for block in blocks])
        return self.begin(latents.reshape(*batch, -1))

    def observe(self, state: State, actions: Any, observation: Observation) -> State:
        """Give the state after one chunk of raw `actions` has led to `observation`."""
        return self._extended(state, actions, observation, self.config.predictor.history)

    def _extended(self, state: State, actions: Any, observation: Observation, frames: int) -> State:
        chunks, seen = self.chunks(actions), self.encode(observation)
        require(chunks.shape[-2] == 1, f"observe takes one chunk of {self.action_block} actions at a time.")
        require(
            seen.batch == state.batch and chunks.shape[:-2] in (state.batch, ()),
            f"The state has the batch shape {tuple(state.batch)}, and so must the actions and the observation.",
        )
        return state.after(chunks[..., 0, :], seen.latent, frames)

    def chunks(self, actions: Any) -> Chunks:
        """Give raw actions as the predictor takes them."""
        return self.codec.to_chunks(checked_actions(actions, self.codec.space, self.action_block).to(self.device))

    @torch.no_grad()
    def anticipate(self, state: State, chunks: int = 5) -> Trajectory:
        """Give what tended to follow in the passive episodes: a prediction under the null action."""
        require(self.config.predictor.null_action, "This model saw no passive episodes, so it needs actions.")
        require(0 < chunks <= MAX_CHUNKS, f"chunks must be 1 to {MAX_CHUNKS}, but is {chunks}.")
        return self.predict(state, state.summary.new_full((*state.batch, chunks, self.config.chunk), torch.nan))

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
            trace = self.trace(frontier, chunks, observed=level == 1)
            return raw, trace, self.advance(frontier.unsqueeze(), chunks[..., 0, :], trace.latents[..., 0, :])

        return grow(state, expand, depth, self.reaches(goal), constraint, self.ceiling)

    def surprise(self, state: State, actions: Any, observation: Observation) -> Float[Tensor, "*batch"]:
        """Score seeing `observation` after one chunk: s means that one normal transition in 10ˢ misses by as much."""
        return self.surprise_of(self._extended(state, actions, observation, self.config.predictor.history + 1))

    def decode(self, latents: Latent) -> Readings:
        """Give the sensor readings that latents stand for, by modality."""
        return self._readings(self._decoder(latents))

    @torch.no_grad()
    def draw(self, latents: Latent) -> UInt8[np.ndarray, "*batch size size 3"]:
        """Give the first camera's view of what latents stand for."""
        return self.heads[ImageDecoder](latents).cpu().numpy()

    @torch.no_grad()
    def forecast(self, state: State, actions: Any, level: float = 0.9, samples: int = 256, seed: int = 0) -> Forecast:
        """Give bands that hold the share `level` of each sensor's outcomes, after each chunk."""
        require(0 < level < 1 and samples >= 16, "level must lie between 0 and 1, and samples be at least 16.")
        decoder, noise, rollout = self._decoder, self.heads[Noise], self.rollout(state, actions)
        chunks, batch = self.chunks(actions)[..., :MAX_CHUNKS, :], rollout.latents.shape[:-2]
        generator = torch.Generator(self.device).manual_seed(seed)
        normal = noise.draw((samples, chunks.shape[-2]), generator)
        drawn = generator.get_state()  # to which each block returns, so that all meet the same noise
        state = state.unsqueeze(len(batch) - len(state.batch))
        rows = (x.expand(*batch, -1, -1).reshape(batch.numel(), *x.shape[-2:]) for x in (*state.tensors, chunks))
        bands = [
            decoder.bands(noise.futures(self, State(*start), ahead, normal), level, generator.set_state(drawn))
            for *start, ahead in zip(*(x.split(max(1, FUTURES_AT_ONCE // samples)) for x in rows), strict=True)
        ]
        edges = torch.cat(bands, 1).view(3, *batch, chunks.shape[-2], -1)
        low, median, high = edges.masked_fill(rollout.latents[..., :1].isnan(), torch.nan)
        return Forecast(self._readings(low), self._readings(median), self._readings(high), rollout)

    def similar(self, state: State, count: int = 5, chunks: int = 5) -> list[Recollection]:
        """Find the most similar moments of `count` different remembered episodes, with the `chunks` after each."""
        require_positive(count=count, chunks=chunks)
        require(not state.batch, "similar takes one state, with no batch axes.")
        return self.heads[Memory].similar(state.summary, count, chunks, self.action_block)

    def _readings(self, values: Float[Tensor, "*batch sensors"]) -> Readings:
        return {name: self.encoder.named[name].restore(x) for name, x in self._decoder.by_name(values).items()}

    @property
    def _decoder(self) -> SensorDecoder:
        require(self.config.sensors, "This model observes no sensors, so it has no readings to decode.")
        return self.heads[SensorDecoder]

    def reaches(self, goal: Goal) -> Predicate | None:
        if goal is None or callable(goal):
            return goal
        target = (goal if isinstance(goal, State) else self.encode(goal)).latent

        def reaches(latents: Tensor) -> Tensor:
            aligned = target.reshape(*target.shape[:-1], *[1] * (latents.ndim - target.ndim), -1)
            return self.is_near(latents, aligned)

        return reaches

    def is_near(self, latents: Latent, goals: Tensor) -> Bool[Tensor, "*batch"]:
        return (latents - goals).square().mean(-1) <= self.heads[Uncertainty].goal_radius

    def steps_between(self, latents: Latent, goals: Tensor, change: Tensor | None = None) -> Float[Tensor, "*batch"]:
        return self.heads[Reach](latents, goals, change)

    def signal_ratios(self, state: State, chunks: Tensor, latents: Tensor) -> Float[Tensor, "*batch chunks signals"]:
        """Divide each sign of unfamiliarity in the prediction `latents` by its limit. The first is the start's."""
        uncertainty = self.heads[Uncertainty]
        return (uncertainty.signals(self.heads, state.path(latents), chunks) / uncertainty.limits).nan_to_num(torch.inf)

    def ood_score(
        self, state: State, chunks: Tensor, latents: Tensor, observed: bool = True
    ) -> Float[Tensor, "*batch chunks"]:
        """Divide the epistemic uncertainty by its ceiling.

        A chunk that is out of distribution taints those after it.
        """
        return self.signal_ratios(state, chunks, latents)[..., 0 if observed else 1 :].amax(-1).cummax(-1).values

    def unfamiliarity(self, latents: Latent) -> Float[Tensor, "*batch"]:
        """Give the OOD score of encoded observations. Above 1, every rollout from them is refused."""
        uncertainty, actions = self.heads[Uncertainty], latents.new_zeros(*latents.shape[:-1], self.config.action_width)
        gaps = uncertainty.remembered_gaps(self.heads[Memory], latents, actions)[..., 0]
        return (gaps / uncertainty.ceiling).maximum(self.novelty(latents))

    def novelty(self, latents: Latent) -> Float[Tensor, "*batch"]:
        """Give the part of `unfamiliarity` that the modalities' own encoders found, which no other can outweigh."""
        return latents[..., -1] * self.config.novelty / (DOUBTFUL * self.config.latent**0.5)

    @torch.no_grad()
    def doubt(self, observation: Observation) -> dict[str, Float[np.ndarray, "*batch"]]:
        """Score each modality by itself, where it can be. Above 1, it is unlike what the model has seen."""
        seen, batch = self.inputs.checked(observation)
        scores = {}
        for name, values in seen.items():
            if (encoder := self.encoder.named[name]).notices_novelty:
                novelty = encoder.with_novelty(encoder.prepare(as_tensor(values, name)).to(self.device))[1]
                scores[name] = torch.as_tensor(novelty).cpu().numpy() / DOUBTFUL
            elif (field := self.schema.fields.get(name, Field())).low:
                scores[name] = field.excess(values) / self.recipe.safety.beyond
        return {name: x.reshape(batch) for name, x in scores.items()}

    def trace(self, state: State, chunks: Chunks, observed: bool = True) -> Trace:
        """Predict with both uncertainties. `observed` is false for a state that was itself predicted."""
        latents, noise = self.predict(state, chunks), self.heads[Noise]
        chunks, before = chunks.expand(*latents.shape[:-1], -1), state.path(latents)[..., :-1, :]
        scores, variance = self.ood_score(state, chunks, latents, observed), noise.variance(noise(before, chunks))
        return Trace(before, latents, scores, variance, self.recipe.planning.constraint_points)

    @torch.no_grad()
    def surprise_of(self, path: State) -> Float[Tensor, "*batch"]:
        """Score the last chunk of a path, whose earlier frames are its history."""
        return self.heads[Surprise](path.actions.shape[-2], self.heads[Noise].last_miss(self, path))

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "model",
            "parameters": sum(p.numel() for net in (self.encoder, self.predictor) for p in net.parameters()),
            "fingerprint": self.fingerprint(),
            "config": asdict(self.config),
            "fitted": list(self.heads.by_name),
            "tasks": self.heads[Endings].sentences[:LISTED_TASKS] if Endings in self.heads else [],
            "schema": self.schema.to_json(),
            **{key: value for key, value in self.record.items() if key != "curve" and not key.startswith("train_")},
        }
