"""Pictures of the room: what each cost makes of it, and two agents crossing it."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw

from plannable.envs.tworoom import GOAL_RADIUS, HIGH, LOW, SIZE, TwoRoom, route_length
from plannable.evaluation.evaluate import Result
from plannable.report.page import BLUE, ORANGE, Picture, Section, new_plot, picture
from plannable.tasks.observation import make_cost
from plannable.world.world_model import WorldModel

GRID, ZOOM, HEADER = 48, 2, 36


def telling_goal(worse: Result, better: Result) -> int:
    """The first goal that only `better` reaches, if there is one."""
    return int(np.argmax(better.outcome.success & ~worse.outcome.success))


def landscape_section(model: WorldModel, costs: Sequence[str], goal: np.ndarray) -> Section:
    room, rng = TwoRoom(), np.random.default_rng(0)
    axis = np.linspace(LOW, HIGH, GRID, dtype=np.float32)
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    size = model.config.modalities[room.modality][0]
    latents, target = (model.encode(room.observe(states, size, rng)).latent for states in (points, goal[None]))
    with torch.no_grad():
        fields = {name: make_cost(name, model)(latents[None, :, None], target)[0].cpu().numpy() for name in costs}
    pictures = []
    for name, field in {"true route length": route_length(points, goal), **fields}.items():
        axes = new_plot(2.6, 2.6)
        axes.set_facecolor("#1c2128")
        axes.contourf(axis, axis, np.ma.array(field, mask=~room.is_free(points)).reshape(GRID, GRID), 18, cmap="YlGnBu")
        axes.plot(*goal, "*", color="#d1242f", markersize=14)
        axes.set(xticks=[], yticks=[], aspect="equal", xlim=(LOW, HIGH), ylim=(HIGH, LOW))
        pictures.append(picture(axes, name))
    text = (
        "The cost of standing at each point, for the goal at the star. Lighter is cheaper. A planner can only "
        "go downhill, so a good cost slopes towards the door from everywhere in the other room."
    )
    return Section("The room, by cost", text, pictures)


def race_section(worse: Result, better: Result) -> Section:
    index = telling_goal(worse, better)
    steps = max(result.outcome.steps[index] for result in (worse, better))
    frames = []
    for step in [*range(0, steps, 2), steps]:
        frame = Image.new("RGB", (2 * SIZE * ZOOM + 16, SIZE * ZOOM + HEADER), "white")
        frame.paste(_panel(worse, index, step, ORANGE), (0, 0))
        frame.paste(_panel(better, index, step, BLUE), (SIZE * ZOOM + 16, 0))
        frames.append(frame)
    frames = [frames[-1], *frames[:-1]]  # a viewer that shows one frame shows the outcome
    palette, buffer = frames[0].quantize(64), io.BytesIO()
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=[1500] + [90] * len(rest), loop=0)
    caption = (
        f"Left, CEM on the cost “{worse.cost}”. Right, the default agent, with “{better.cost}”. The ring is the goal."
    )
    text = "Both agents use the same world model, and get the goal as an image."
    return Section("One goal, two agents", text, [Picture(buffer.getvalue(), caption, "gif")])


def _panel(result: Result, index: int, step: int, colour: str) -> Image.Image:
    taken = int(result.outcome.steps[index])
    path = result.outcome.paths[index, : min(step, taken) + 1]
    room = Image.fromarray(TwoRoom().observe(path[-1:], SIZE, np.random.default_rng(0))[0]).resize((SIZE * ZOOM,) * 2)
    pen = ImageDraw.Draw(room)
    pen.line((ZOOM * path).ravel().tolist(), colour, 3, "curve")
    pen.circle((ZOOM * result.suite.goals[index]).tolist(), ZOOM * GOAL_RADIUS, outline="#1a7f37", width=4)
    panel = Image.new("RGB", (room.width, room.height + HEADER), "white")
    panel.paste(room, (0, HEADER))
    verdict = "" if step < taken else ", reached" if result.outcome.success[index] else ", not reached"
    ImageDraw.Draw(panel).text((20, 4), f"{result.cost}: step {len(path) - 1}{verdict}", colour, font_size=22)
    return panel
