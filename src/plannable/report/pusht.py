"""Film strips of the agent at work."""

import numpy as np

from plannable.envs.pusht.drawing import draw
from plannable.evaluation.evaluate import Result
from plannable.report.page import Section, new_plot, picture

ATTEMPTS, FRAMES, SIZE = 3, 6, 160


def attempts_section(result: Result) -> Section:
    pictures, outcome = [], result.outcome
    for index in range(min(ATTEMPTS, len(result.suite))):
        steps = np.linspace(0, outcome.steps[index], FRAMES).astype(int)
        states = np.concatenate([outcome.paths[index, steps], result.suite.goals[index, None]])
        axes = new_plot(9, 1.6)
        axes.imshow(np.concatenate(list(draw(states, SIZE)), 1))
        axes.set_xticks(SIZE * (np.arange(FRAMES + 1) + 0.5), [*(f"step {step}" for step in steps), "the goal"])
        axes.set_yticks([])
        pictures.append(picture(axes, "Reached" if outcome.success[index] else "Not reached"))
    text = f"The first goals of {result.suite.name}. The green T is scenery: the goal is the image on the right."
    return Section("Attempts", text, pictures, columns=1)
