"""What a demo trains, and what it finds out."""

from dataclasses import dataclass
from typing import Any

from plannable.envs.simulator import Simulator
from plannable.report.page import Section
from plannable.training.config import TrainConfig


@dataclass(frozen=True)
class Setup:
    simulator: Simulator
    episodes: int
    training: TrainConfig


@dataclass(frozen=True)
class Study:
    title: str
    summary: list[str]
    sections: list[Section]
    results: dict[str, Any]  # as JSON
