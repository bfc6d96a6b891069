"""What a demo finds out about the model that it trained."""

from dataclasses import dataclass
from typing import Any

from plannable.report.page import Section


@dataclass(frozen=True)
class Study:
    title: str
    summary: list[str]
    sections: list[Section]
    results: dict[str, Any]  # as JSON
