"""The routes that report to the fleet or change its model, and what the server tells people and Prometheus."""

import base64
import io
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
import torch
from fastapi import APIRouter, Depends, Query, Request, Response
from jinja2 import Environment, PackageLoader
from PIL import Image
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from plannable.data.transitions import Transitions
from plannable.fleet.fleet import Fleet
from plannable.fleet.verification import Region
from plannable.heads.image_decoder import ImageDecoder
from plannable.service import schemas
from plannable.service.access import Limits, Refusal, at_most
from plannable.service.converting import answer, decoded, trail_of

WIDTH, HEIGHT = 600, 140
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"

_TEMPLATES = Environment(loader=PackageLoader("plannable.service"), autoescape=True)
_TEMPLATES.filters["clock"] = lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def status_page(fleet: Fleet, model: dict[str, Any], regions: list[Region]) -> str:
    timeline = fleet.ledger.timeline()
    top = max([2.0, *(surprise for _, surprise in timeline)])
    points = [(WIDTH * i / max(len(timeline) - 1, 1), HEIGHT * (1 - s / top)) for i, (_, s) in enumerate(timeline)]
    return _TEMPLATES.get_template("status.html").render(
        model,
        timeline=timeline,
        top=top,
        size=(WIDTH, HEIGHT),
        line=" ".join(f"{x:.1f},{y:.1f}" for x, y in points),
        regions=[(region, _thumbnail(fleet, region)) for region in regions],
    )


def _thumbnail(fleet: Fleet, region: Region) -> str | None:
    model, buffer = fleet.model, io.BytesIO()
    if ImageDecoder not in model.heads:
        return None
    Image.fromarray(model.draw(torch.tensor(region.latent, device=model.device))).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)  # seconds


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("plannable_requests", "Requests answered", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "plannable_request_seconds", "Time to answer", ["route"], registry=registry, buckets=BUCKETS
        )
        self.anomalies = Counter("plannable_anomalies", "Reported transitions that were anomalous", registry=registry)
        stored = Gauge("plannable_transitions", "Transitions in the ledger", registry=registry)
        stored.set_function(lambda: len(fleet.ledger))
        version = Gauge("plannable_model_version", "The version in use", registry=registry)
        version.set_function(lambda: fleet.versions.current.number)

    def count(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)


POLL_SECONDS = 2.0
MOST_PRIORITIES = 48


def may_update(request: Request) -> None:
    if not request.scope["member"].may_update:
        raise Refusal(
            403, "This token may not change the model or read its data. Make one with `plannable token --may-update`."
        )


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
        """Give the latent regions where the model diverges most from recent reports."""
        fleet = self._fleet
        with self._ranking:
            if self._ranked[0] != (now := (fleet.ledger.contributors(), fleet.versions.current.number)):
                self._ranked = now, fleet.priorities(MOST_PRIORITIES)
            return self._ranked[1][:count]

    def model(self) -> dict[str, Any]:
        """Give the model's shapes, its version, the contributors and the last update."""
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
