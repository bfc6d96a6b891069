"""The whole loop in one process: a model that many robots use, report to and improve. Arrays are NumPy's."""

import threading
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from plannable.data.observations import Observation
from plannable.data.transitions import Trail, Transitions
from plannable.fleet.ledger import LOCAL, Ledger
from plannable.fleet.updating import Update, update
from plannable.fleet.verification import Partition, Region, surprises
from plannable.fleet.versions import Versions
from plannable.heads.surprise import Surprise
from plannable.model.actions import checked_actions
from plannable.model.table import affordable
from plannable.policy.interface import Decision, Receipt
from plannable.policy.local import as_state, profile_of
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath, exclusive
from plannable.runtime.graphs import drawing_random_numbers
from plannable.runtime.progress import Progress, silent
from plannable.world.checkpoint import load
from plannable.world.world_model import WorldModel

RANKED, TRAINED_ON = 10_000, 200_000  # the latest transitions
LARGEST = 1e4  # of a latent's values, which are near 1


class Fleet:
    """`folder`, by default `<model>.fleet`, holds the ledger and the updates. The model itself is only read."""

    def __init__(
        self,
        model: StrPath,
        folder: StrPath | None = None,
        *,
        trusted: Collection[str] = (LOCAL,),
        device: str = "auto",
        **options: Any,
    ) -> None:
        """A `trusted` contributor's word alone shows that the world has changed. `options` are those of an agent."""
        base, self.trusted = load(model, device), set(trusted)
        self.folder = Path(folder or f"{Path(model).resolve()}.fleet")
        self.profile = profile_of(base)
        base = base.with_head(Surprise)  # which a model of format version 1 lacks
        with ExitStack() as stack:
            stack.enter_context(exclusive(self.folder / "versions"))
            self.ledger = stack.enter_context(Ledger(self.folder / "ledger.sqlite"))
            self.ledger.expect(
                self.profile.encoder, [[base.config.latent], [base.action_block, len(base.codec.space.low)]]
            )
            self.ledger.set_note("schema", base.schema.to_json())
            self.versions = Versions(base, Path(model), self.ledger, self.folder, options)
            self.partition = Partition(base)
            self.close = stack.pop_all().close
        self._planning, self._changing = threading.Lock(), threading.RLock()

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def model(self) -> WorldModel:
        """The version in use."""
        return self.versions.current.model

    def encode(self, observation: Observation) -> Trail:
        return self.profile.at(self.model.encode(observation).latent.cpu().numpy())

    def check(self, trail: Trail, most_frames: int) -> None:
        latents, actions, profile = trail.latents, trail.actions, self.profile
        require(
            latents.ndim >= 2
            and latents.size
            and latents.shape[-2] <= most_frames
            and latents.shape[-1] == profile.latent,
            f"Latents must have the shape (..., 1 to {most_frames}, {profile.latent}), not {latents.shape}.",
        )
        wanted = (*latents.shape[:-2], latents.shape[-2] - 1, profile.action_block, len(profile.space.low))
        require(
            actions.shape == wanted,
            f"The actions between those latents must have the shape {wanted}, not {actions.shape}.",
        )
        require((np.abs(latents) < LARGEST).all(), f"Latents must be finite and below {LARGEST:,.0f}.")
        if actions.size:
            checked_actions(actions, profile.space, profile.action_block)

    def plan(self, state: Trail, goal: Float[np.ndarray, "*batch latent"], *given: Any, **named: Any) -> Decision:
        """As `Policy.plan`, by the version in use."""
        policy = self.versions.current.policy
        with self._planning:
            return policy.plan(state, goal, *given, **named)

    def submit(self, transitions: Transitions, contributor: str = LOCAL) -> Receipt:
        """Verify them afresh, whatever they say of themselves, and store them."""
        model, trails = self.model, transitions.trails
        self.check(trails, self.profile.history + 1)
        require(
            trails.latents.ndim == 3 and trails.latents.shape[1] > 1,
            "Transitions need latents of the shape (n, 2 or more, latent).",
        )
        counts = {
            len(transitions.episodes),
            len(transitions.steps),
            len(trails.latents),
            len(transitions.observations or transitions.steps),
        }
        require(len(counts) == 1, "There must be as many episodes, steps and observations as transitions.")
        for frames in transitions.observations or ():
            require(
                model.inputs.checked(frames)[1] == (model.action_block + 1,),
                f"Each transition's observations need {model.action_block + 1} frames.",
            )
        surprise = model.surprise_of(as_state(model, trails)).cpu().numpy()
        return Receipt(self.ledger.submit(replace(transitions, surprise=surprise), contributor), surprise)

    def priorities(self, count: int = 10) -> list[Region]:
        """The regions where the version in use diverges most from recent reports."""
        model = self.model
        log = self.ledger.recent(affordable(model, RANKED))
        return self.partition.rank(log, surprises(model, log), self.trusted)[:count]

    def update(self, steps: int = 1500, progress: Progress = silent) -> Update:
        """Train a candidate, and swap it in if it passes. Other threads carry on meanwhile."""
        with self._changing, drawing_random_numbers():
            seen = len(self.ledger)
            outcome = update(
                self.versions.base, self.model, self.ledger.recent(TRAINED_ON), self.trusted, steps, progress
            )
            if outcome.model is not None:
                self.versions.promote(outcome.model, outcome.contributors)
            summary = {"promoted": outcome.model is not None, "reason": outcome.reason, "suspects": outcome.suspects}
            checks = [
                {**asdict(check), "value": min(check.value, 1e30), "passed": check.passed} for check in outcome.checks
            ]
            self.ledger.set_note("last_update", {**summary, "checks": checks, "time": time.time(), "transitions": seen})
            self.ledger.set_note("paused", False)
            return outcome

    def is_due(self, after: int) -> bool:
        """Whether so many transitions have come since the last attempt, and divergence persists somewhere."""
        fresh = len(self.ledger) - (self.ledger.note("last_update") or {}).get("transitions", 0)
        return fresh >= after and not self.ledger.note("paused") and any(r.persistent for r in self.priorities(1))

    def roll_back(self) -> int:
        """To the version before. Nothing is due again until `update` is called."""
        with self._changing:
            require(self.versions.history, "The original model is in use, so there is nothing to roll back.")
            self.ledger.set_note("paused", True)
            self.versions.roll_back()
            return self.versions.current.number

    def exclude(self, contributor: str) -> None:
        """Drop every version that learned from them. `update` then rebuilds the model from the others' reports."""
        with self._changing:
            self.ledger.exclude(contributor)
            self.versions.forget(contributor)
