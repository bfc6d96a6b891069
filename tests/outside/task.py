"""A task that lives outside the package: bring one sensor to a level, wherever the others are."""

from dataclasses import dataclass

import numpy as np

import plannable


@dataclass(frozen=True)
class Level(plannable.Task):
    levels: object

    def embed(self, embed):
        return np.array(self.levels)[..., None]

    def score(self, model, trajectories, goal):
        return (model.decode(trajectories)["place"][..., 0] - goal[:, None]).abs().mean(-1)

    def is_met(self, model, summaries, goal):
        return (model.decode(summaries)["place"][:, 0] - goal[:, 0]).abs() < 0.15
