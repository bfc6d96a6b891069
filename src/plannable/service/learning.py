"""The routes that report to the fleet, and those that change its model."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Query, Request, Response

from plannable.data.transitions import Transitions
from plannable.fleet.fleet import Fleet
from plannable.fleet.verification import Region
from plannable.service import schemas
from plannable.service.access import Limits, Refusal, at_most
from plannable.service.converting import answer, decoded, trail_of
from plannable.service.status import Metrics

POLL_SECONDS = 2.0
MOST_PRIORITIES = 48


def may_update(request: Request) -> None:
    if not request.scope["member"].may_update:
        raise Refusal(403, "This token may not change the model. Make one with `plannable token --may-update`.")


class Learning:
    def __init__(self, fleet: Fleet, limits: Limits, metrics: Metrics) -> None:
        self._fleet, self._limits, self._metrics, self.router = fleet, limits, metrics, APIRouter()
        self._busy, self._ranking, self._error = threading.Lock(), threading.Lock(), ""
        self._ranked: tuple[object, list[Region]] = None, []
        self.router.post("/transitions", response_model=schemas.ReportAnswer)(self.transitions)
        self.router.get("/priorities")(self.priorities)
        self.router.get("/model")(self.model)
        for path, route, status in (
            ("/update", self.update, 202),
            ("/exclude", self.exclude, 202),
            ("/rollback", self.roll_back, 200),
        ):
            self.router.post(path, status_code=status, dependencies=[Depends(may_update)])(route)

    def transitions(self, report: schemas.Report, request: Request) -> Response:
        """Verify and store transitions. Once this answers they are on disk, and sending them again changes nothing."""
        fleet = self._fleet
        trails = trail_of(report, fleet.profile)
        at_most(len(trails.latents), self._limits.batch, "transitions")
        frames = report.observations and decoded(report.observations, fleet.profile.inputs, self._limits)
        transitions = Transitions(report.encoder, report.episodes, np.array(report.steps), trails, frames or None)
        receipt = fleet.submit(transitions, request.scope["member"].name or report.contributor)
        self._metrics.anomalies.inc(int(receipt.anomalies.sum()) if receipt.stored else 0)
        return answer(vars(receipt), report)

    def priorities(self, count: Annotated[int, Query(ge=1, le=MOST_PRIORITIES)] = 10) -> list[Region]:
        """The latent regions where the model diverges most from recent reports."""
        fleet = self._fleet
        with self._ranking:
            if self._ranked[0] != (now := (fleet.ledger.contributors(), fleet.versions.current.number)):
                self._ranked = now, fleet.priorities(MOST_PRIORITIES)
            return self._ranked[1][:count]

    def model(self) -> dict[str, Any]:
        """The model's shapes, its version, the contributors and the last update."""
        fleet = self._fleet
        failure = self._error and {"promoted": False, "reason": self._error}
        return {
            "profile": asdict(fleet.profile),
            "version": fleet.versions.current.number,
            "updating": self._busy.locked(),
            "last_update": failure or fleet.ledger.note("last_update"),
            "transitions": len(fleet.ledger),
            "contributors": fleet.ledger.contributors(),
        }

    def update(self) -> dict[str, Any]:
        """Start training a candidate, which is swapped in if it passes. /model tells how it went."""
        self._change(lambda: None, then_update=True)
        return {"updating": True}

    def exclude(self, exclusion: schemas.Exclusion) -> dict[str, Any]:
        """Stop using a contributor's transitions, and any version that learned from them. Then rebuild."""
        self._change(lambda: self._fleet.exclude(exclusion.contributor), then_update=True)
        return {"updating": True}

    def roll_back(self) -> dict[str, int]:
        """Return to the version before. Automatic updates pause until the next /update."""
        self._change(self._fleet.roll_back, then_update=False)
        return {"version": self._fleet.versions.current.number}

    def update_when_due(self, after: int, stop: threading.Event) -> None:
        while not stop.wait(POLL_SECONDS):
            with suppress(OSError):  # a ledger that cannot be read now is tried again
                if not self._error and self._fleet.is_due(after) and self._busy.acquire(blocking=False):
                    self._update(unless_paused=True)

    def _change(self, change: Callable[[], object], then_update: bool) -> None:
        if not self._busy.acquire(blocking=False):
            raise Refusal(409, "An update is running. Try again when /model says that it is over.")
        try:
            change()
        except BaseException:
            self._busy.release()
            raise
        if then_update:
            threading.Thread(target=self._update, daemon=True).start()
        else:
            self._busy.release()

    def _update(self, unless_paused: bool = False) -> None:
        try:
            self._error = ""
            if not (unless_paused and self._fleet.ledger.note("paused")):  # by a rollback since it fell due
                self._fleet.update()
        except Exception:
            logging.getLogger(__name__).exception("An update failed")
            self._error = "The update failed, and the model is unchanged. The server's log has the cause."
        finally:
            self._busy.release()
