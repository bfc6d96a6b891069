"""Run the demo, then drive a Gymnasium environment with its model.

python examples/demo.py runs/first
"""

from pathlib import Path

import gymnasium as gym
import tyro

import plannable
from plannable.cli.main import main as command_line


def main(out: tyro.conf.Positional[Path], scale: float = 1.0):
    command_line(["demo", "--out", str(out), "--scale", str(scale)])

    env = gym.make("plannable/TwoRoom-v0", max_episode_steps=100)
    agent = plannable.Agent.load(out / "model")
    goal_image, _ = env.reset(options={"state": [170, 180]})
    image, _ = env.reset(options={"state": [50, 180], "goal": [170, 180]})
    agent.reset(goal_image)
    reached = timed_out = False
    while not (reached or timed_out):
        image, _, reached, timed_out, _ = env.step(agent.act(image))
    print(f"The agent {'reached' if reached else 'missed'} the goal in {agent.decisions} decisions.")


if __name__ == "__main__":
    tyro.cli(main)
