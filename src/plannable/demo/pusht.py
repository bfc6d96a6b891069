"""PushT: distant goals from images alone, sized to the device."""

import math
from dataclasses import dataclass

import torch

from plannable.data.importing import logged_motion
from plannable.demo.study import Setup, Study
from plannable.envs.pusht.env import PushT
from plannable.envs.pusht.play import Demonstrations
from plannable.evaluation.evaluate import evaluate
from plannable.model.world_model import WorldModel
from plannable.report.pusht import attempts_section
from plannable.report.success import DEFAULT, success_section
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress
from plannable.training.config import TrainConfig

SUITES, GOALS = ("go25", "go50", "go75"), 200
REPLAYED, RESERVED = 0.725, 0.82  # demonstrations are replayed up to the first share, and goals come after the second


@dataclass(frozen=True)
class Size:
    episodes: int
    minutes: float
    width: int
    batch: int


GPU, LAPTOP = Size(10_000, 4.0, 512, 256), Size(6_000, 18.0, 256, 128)


def setup(device: torch.device, scale: float, demos: StrPath | None) -> Setup:
    size, replays = GPU if device.type == "cuda" else LAPTOP, None
    if demos is not None:
        logged = logged_motion(demos)
        require(len(logged) >= 6, f"{demos} has {len(logged)} episodes, too few to hold some out for goals.")
        replays = Demonstrations.of(logged[: int(REPLAYED * len(logged))])
    training = TrainConfig(minutes=scale * size.minutes, width=size.width, batch=size.batch)
    return Setup(PushT(replays), math.ceil(scale * size.episodes), training)


def goal_episodes(demos: StrPath) -> range:
    count = len(logged_motion(demos))
    return range(int(RESERVED * count), count)


def study(model: WorldModel, scale: float, demos: StrPath | None, progress: Progress) -> Study:
    episodes = goal_episodes(demos) if demos else None
    goals = min(GOALS, math.ceil(GOALS * scale))
    results = [
        evaluate(model, "pusht", s, goals=goals, data=demos, episodes=episodes, progress=progress) for s in SUITES
    ]
    source = f"demonstrations {episodes[0]} to {episodes[-1]}" if episodes else "fresh scripted play"
    return Study(
        "Reaching distant goal images in PushT",
        [
            f"Goals come from {source}, which training never saw.",
            *(f"{r.suite.name}: {r.success} of {goals} goals." for r in results),
        ],
        [attempts_section(results[-1]), success_section({r.suite.name: {DEFAULT: r} for r in results})],
        {"results": [result.to_json() for result in results]},
    )
