"""Sections to one HTML page that holds its own pictures. All text is escaped."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plannable.audit.case import Finding
from plannable.runtime.files import staged_file

BLUE, ORANGE, GREEN, GREY = "#2563c9", "#d9730d", "#1a7f37", "#8a8f98"


@dataclass(frozen=True)
class Picture:
    content: bytes
    caption: str
    kind: str = "png"

    @property
    def uri(self) -> str:
        return f"data:image/{self.kind};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    pictures: Sequence[Picture] = ()
    table: Sequence[Sequence[str]] = ()  # its first row is the header
    columns: int = 3  # of pictures, on a wide screen
    leads: bool = False  # whether it comes before the verdicts


def new_plot(width: float = 4.4, height: float = 3.0) -> Axes:
    axes = Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def picture(axes: Axes, caption: str) -> Picture:
    buffer, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(buffer, format="png", dpi=140)
    return Picture(buffer.getvalue(), caption)


def write_report(
    path: Path, title: str, summary: Sequence[str], sections: Sequence[Section], findings: Sequence[Finding] = ()
) -> None:
    template = Environment(loader=PackageLoader("plannable.report"), autoescape=True).get_template("page.html")
    with staged_file(path) as staging:
        staging.write_text(
            template.render(title=title, summary=summary, sections=sections, findings=findings), encoding="utf-8"
        )
