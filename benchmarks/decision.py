"""TwoRoom with default settings: collection, and the calls of `act` that replan, from 224 px frames."""

import functools

import gymnasium as gym
import numpy as np

import plannable
from benchmarks.timing import SCRATCH, header, row, seconds, show
from plannable.demo.running import TWOROOM_EPISODES, TWOROOM_STEPS
from plannable.evaluation.suites import make_suite


def decision_times(agent, goals=40):
    env = gym.make("plannable/TwoRoom-v0")
    suite = make_suite("tworoom", "hard", goals=goals)
    times = []
    reached = 0
    for start, goal in zip(suite.starts, suite.goals, strict=True):
        agent.reset(env.reset(options={"state": goal})[0])
        observation, actions = env.reset(options={"state": start, "goal": goal})[0], []
        for _ in range(suite.budgets.max()):
            before = agent.decisions
            taken = seconds(lambda a=actions, o=observation: a.append(agent.act(o)))
            if agent.decisions > before:
                times.append(taken)
            observation, _, done, _, _ = env.step(actions[-1])
            if done:
                reached += 1
                break
    return times, f"{reached} of {goals}"


@functools.cache
def small_model():
    """The demo's model, and the seconds that collecting and training took."""
    collecting = seconds(lambda: plannable.collect("tworoom", SCRATCH / "room", TWOROOM_EPISODES))
    training = seconds(
        lambda: plannable.train(SCRATCH / "room", SCRATCH / "small", plannable.TrainConfig(steps=TWOROOM_STEPS))
    )
    return plannable.load(SCRATCH / "small"), collecting, training


def main():
    model, collecting, training = small_model()
    times, reached = decision_times(plannable.Agent(model))
    header("Collection", "Training and fitting", "Decisions", "Median", "p95", "Slowest", "Goals reached")
    rate = f"{101 * TWOROOM_EPISODES / collecting:,.0f} frames/s"
    row(rate, show(training), len(times), *map(show, np.quantile(times, [0.5, 0.95, 1])), reached)
