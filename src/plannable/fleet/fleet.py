"""The whole loop in one process: the versions of a model that many robots use, report to and improve."""

import threading
import time
import uuid
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from plannable.data.observations import Observation
from plannable.data.transitions import Trail, Transitions
from plannable.fleet.ledger import LOCAL, Ledger
from plannable.fleet.updating import Update, update
from plannable.fleet.verification import Partition, Region, surprises
from plannable.heads.surprise import Surprise
from plannable.model.latent_model import checked_actions
from plannable.model.table import affordable
from plannable.policy.interface import Decision, Receipt
from plannable.policy.local import LocalPolicy, as_state, profile_of
from plannable.runtime.devices import drawing_random_numbers
from plannable.runtime.errors import require
from plannable.runtime.files import MODEL, StrPath, exclusive, read_json, staged_folder
from plannable.runtime.progress import Progress, silent
from plannable.tasks.goals import Grounded
from plannable.world import checkpoint
from plannable.world.checkpoint import load
from plannable.world.world_model import WorldModel

KEPT = 5  # updates on disk that can be rolled back to


@dataclass(frozen=True)
class Version:
    """A request takes one of these and keeps it, so a swap never reaches it halfway."""

    number: int  # 0 is the original
    model: WorldModel
    policy: LocalPolicy


class Versions:
    def __init__(self, base: WorldModel, source: Path, ledger: Ledger, folder: Path, options: dict[str, Any]) -> None:
        """`source` is the folder of `base`, and `options` are those of each version's policy."""
        self.base, self._source, self._ledger, self._folder, self._options = base, source, ledger, folder, options
        self._use(self.history)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The updates that are on disk, with the one in use last."""
        return self._ledger.note("versions") or []

    def promote(self, model: WorldModel, contributors: list[str]) -> None:
        number = (self._ledger.note("last_version") or 0) + 1
        while self._path(number).exists():  # which this ledger did not make
            number += 1
        self._ledger.set_note("last_version", number)
        model.record["update"] = stamp = uuid.uuid4().hex
        with staged_folder(self._path(number), MODEL) as folder:
            checkpoint.save(model, folder)
        entry = {"number": number, "stamp": stamp, "time": time.time(), "contributors": contributors}
        self._use([*self.history, entry][-KEPT:])

    def roll_back(self) -> None:
        self._use(self.history[:-1])

    def forget(self, contributor: str) -> None:
        self._use([entry for entry in self.history if contributor not in entry["contributors"]])

    def _use(self, history: list[dict[str, Any]]) -> None:
        """Switch to the last of `history`, and delete the updates that the ledger thereby retires."""
        number = history[-1]["number"] if history else 0
        require(
            not history or self._is_made_here(history[-1]),
            f"{self._ledger.path} says that {self._path(number)} is in use, but that folder is missing or holds "
            "another model. Keep a ledger together with its versions, or choose another --folder.",
        )
        model = checkpoint.load(self._path(number), self.base.device) if number else self.base
        model.schema = self.base.schema
        version = Version(number, model, LocalPolicy(model, version=number, **self._options))
        retired = [entry for entry in self.history if entry not in history]
        self._ledger.set_note("versions", history)
        self.current = version
        for entry in filter(self._is_made_here, retired):
            if not self._path(entry["number"]).samefile(self._source):
                MODEL.remove(self._path(entry["number"]))

    def _is_made_here(self, entry: dict[str, Any]) -> bool:
        """An update and its entry in the ledger share a stamp, which before format version 3 both lack."""
        path = self._path(entry["number"])
        return MODEL.describes(path) and read_json(path / MODEL.manifest)["record"].get("update") == entry.get("stamp")

    def _path(self, number: int) -> Path:
        return self._folder / f"version-{number}"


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
        self._planning, self._grounding, self._changing = threading.Lock(), threading.Lock(), threading.RLock()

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
            latents.size and latents.shape[-2:] in {(n + 1, profile.latent) for n in range(most_frames)},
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
        """Plan as `Policy.plan` says, by the version in use."""
        policy = self.versions.current.policy
        with self._planning:
            return policy.plan(state, goal, *given, **named)

    def ground(self, task: Grounded) -> Float[np.ndarray, "*batch width"]:
        with self._grounding:
            return self.versions.current.policy.ground(task)

    def submit(self, transitions: Transitions, contributor: str = LOCAL) -> Receipt:
        """Verify them afresh, whatever they say of themselves, and store them."""
        model, trails = self.model, transitions.trails
        self.check(trails, self.profile.history + 1)
        require(
            trails.latents.ndim == 3 and trails.latents.shape[1] > 1,
            "Transitions need latents of the shape (n, 2 or more, latent).",
        )
        columns = transitions.episodes, transitions.steps, trails.latents, transitions.observations or transitions.steps
        counts = set(map(len, columns))
        require(len(counts) == 1, "There must be as many episodes, steps and observations as transitions.")
        for frames in transitions.observations or ():
            require(
                model.inputs.checked(frames)[1] == (model.action_block + 1,),
                f"Each transition's observations need {model.action_block + 1} frames.",
            )
        surprise = model.surprise_of(as_state(model, trails)).cpu().numpy()
        return Receipt(self.ledger.submit(replace(transitions, surprise=surprise), contributor), surprise)

    def priorities(self, count: int = 10) -> list[Region]:
        """Give the regions where the version in use diverges most from recent reports."""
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
        """Say whether so many transitions have come since the last attempt, and divergence persists somewhere."""
        fresh = len(self.ledger) - (self.ledger.note("last_update") or {}).get("transitions", 0)
        return fresh >= after and not self.ledger.note("paused") and any(r.persistent for r in self.priorities(1))

    def roll_back(self) -> int:
        """Go back to the version before. Nothing is due again until `update` is called."""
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
