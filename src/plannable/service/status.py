"""What the server tells people and Prometheus. The status page holds no script, and all its text is escaped."""

import base64
import io
import time
from typing import Any

import torch
from jinja2 import Environment, PackageLoader
from PIL import Image
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from plannable.fleet.fleet import Fleet
from plannable.fleet.verification import Region
from plannable.heads.image_decoder import ImageDecoder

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
