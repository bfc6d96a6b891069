"""The status page. It holds no script, and all text is escaped."""

import base64
import io
import time
from typing import Any

import torch
from jinja2 import Environment, PackageLoader
from PIL import Image

from plannable.loop.fleet import Fleet
from plannable.loop.verification import Region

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
    if "painter" not in model.fitted:
        return None
    Image.fromarray(model.draw(torch.tensor(region.latent, device=model.device))).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
