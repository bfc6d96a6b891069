"""The evidence that the checks share, gathered once, and the finding that each of them returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from plannable.audit.worlds import Pool, World, logged_pool, make_world
from plannable.data.corpus import Corpus, Data
from plannable.heads.base import fit_heads
from plannable.heads.memory import Memory
from plannable.model.dynamics import State
from plannable.model.metrics import LinearProbe
from plannable.model.table import LatentTable, affordable
from plannable.planning.guard import Chart
from plannable.planning.strategies import defaults
from plannable.runtime.errors import require
from plannable.runtime.progress import Progress, silent
from plannable.tasks.observation import Cost, make_cost
from plannable.world.matching import matched
from plannable.world.world_model import WorldModel

Verdict = Literal["fail", "warn", "pass", "skipped"]
Evidence = Literal["measured", "conditional", "undecidable"]

VERDICTS = ("fail", "warn", "pass", "skipped")
# A fault makes those after it look bad too, so the first is the one to mend.
CAUSES = ["collapsed encoder", "twisted hand-off", "shifted actions", "unexcited actions", "ignored actions"]
CAUSES += [
    "nuisance in the latent",
    "ill-conditioned rollout",
    "changed predictor",
    "poor prediction",
    "misranking cost",
    "no better than holding still",
]


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    summary: str
    figures: Mapping[str, Any] = field(default_factory=dict)  # the first is the headline
    cause: str | None = None
    fix: str | None = None
    evidence: Evidence = "measured"
    assumes: str | None = None  # what a conditional finding rests on
    can_fail: bool = True  # A check that only describes earns no credit by passing.
    plots: Mapping[str, Any] = field(default_factory=dict, repr=False)  # arrays for the report

    @property
    def rank(self) -> tuple[int, int]:
        return VERDICTS.index(self.verdict), CAUSES.index(self.cause) if self.cause in CAUSES else len(CAUSES)

    @property
    def badge(self) -> str:
        return "noted" if self.verdict == "pass" and not self.can_fail else self.verdict

    def to_json(self) -> dict[str, Any]:
        content = {name: value for name, value in vars(self).items() if name != "plots"}
        return _plain({**content, "badge": self.badge, "figure": next(iter(self.figures.values()), None)})


def skipped(check: str, why: str, fix: str | None = None) -> Finding:
    return Finding(check, "skipped", why, fix=fix, evidence="undecidable")


def _plain(value: Any) -> Any:
    """Convert it to what JSON can hold, which has no NaN or infinity."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value


FRAMES, HELD_FRAMES = 40_000, 10_000
ENCODING_SECONDS = 40.0
CHUNKS, WINDOWS = 5, 2048
COMPARED_COSTS = ("latent", "trm", "hybrid", "reach", "task")


@dataclass(frozen=True)
class Case:
    model: WorldModel
    corpus: Corpus
    train: LatentTable  # what probes are fitted on
    held: LatentTable  # and what is measured
    is_unseen: bool  # whether the model is known not to have trained on `held`
    cost: str  # the one that is judged
    chart: Chart | None
    world: World | None
    seed: int
    progress: Progress

    @classmethod
    def gather(
        cls,
        model: WorldModel,
        data: Data,
        *,
        env: str | gym.Env | None = None,
        suite: str | None = None,
        cost: str | None = None,
        chart: Chart | None = None,
        seed: int = 0,
        progress: Progress = silent,
    ) -> "Case":
        """What the model lacks for the audit is made on a copy."""
        require(env is not None or suite is None, "--suite needs --env.")
        require(seed >= 0, f"--seed must not be negative, but is {seed}.")
        corpus, model = matched(model, data).acted(), model.fork()
        model.adopt_actions(corpus)
        cost = cost or defaults(model)[1]
        make_cost(cost, model)
        world = None if env is None else make_world(model, env, suite, seed)
        span = model.action_block * (model.config.predictor.history + 1)
        seen, unseen = corpus.seen_in(model.record)
        if len(seen) and (unseen.lengths > span).any():
            train, held, is_unseen = seen, unseen, True
        else:
            train, held = corpus.split(2 * model.recipe.training.held_out, span)
            is_unseen = "train_keys" in model.record and not len(seen)
        torch.manual_seed(seed)
        tables = [
            LatentTable.encode(model, part.where(part.lengths > span).at_most(frames), ENCODING_SECONDS / 2, progress)
            for part, frames in ((train, FRAMES), (held, HELD_FRAMES))
        ]
        if Memory not in model.heads:
            model.heads = fit_heads(model, tables[0], tables[1], 0, [Memory.name], heads=model.heads, seed=seed)
        return cls(model, corpus, tables[0], tables[1], is_unseen, cost, chart, world, seed, progress)

    @cached_property
    def windows(self) -> Int[Tensor, "n frames"]:
        """Held-out rows, a chunk apart: a history, and up to 5 chunks more."""
        chunks = self.held.most_chunks(self.known - 1 + CHUNKS)
        return self.held.windows(chunks + 1, affordable(self.model, WINDOWS))

    @property
    def known(self) -> int:
        return self.model.config.predictor.history

    @cached_property
    def start(self) -> State:
        return self.held.state(self.windows[:, : self.known])

    @cached_property
    def chunks(self) -> Float[Tensor, "n chunks chunk"]:
        """The logged actions that follow `start`."""
        return self.held.chunks(self.windows[:, self.known - 1 : -1])

    @cached_property
    def probe(self) -> LinearProbe | None:
        return None if self.train.states is None else LinearProbe(self.train.latents, self.train.states)

    @cached_property
    def costs(self) -> dict[str, Cost]:
        """The judged cost, and the others that the model has."""
        has = {"latent", *self.model.heads.by_name}
        others = [name for name in COMPARED_COSTS if name.replace("hybrid", "trm") in has]
        return {name: make_cost(name, self.model) for name in (self.cost, *others)}

    @cached_property
    def pool(self) -> Pool | None:
        return self.world.pool() if self.world else logged_pool(self.model, self.train, self.held)
