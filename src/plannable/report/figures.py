"""Sections on how training went, and on how often and how an agent reaches its goals."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw

from plannable.envs.collection import make_simulator
from plannable.envs.tworoom import GOAL_RADIUS, HIGH, LOW, SIZE, TwoRoom, route_length
from plannable.evaluation.evaluate import Result
from plannable.evaluation.runner import Estimate, rate
from plannable.report.page import BLUE, GREY, ORANGE, Picture, Section, new_plot, picture
from plannable.tasks.observation import make_cost
from plannable.world.world_model import WorldModel


def training_section(model: WorldModel) -> Section:
    curve, final = model.record["curve"], model.record["held_out"]
    steps = [point["step"] for point in curve]
    errors, straightness = new_plot(), new_plot()
    errors.semilogy(steps, [point["shuffled_error"] for point in curve], color=GREY, label="shuffled actions")
    errors.semilogy(steps, [point["error"] for point in curve], color=BLUE, label="true actions")
    errors.set(xlabel="training step", ylabel="error over “nothing changes”")
    errors.legend(frameon=False)
    straightness.plot(steps, [point["straightness"] for point in curve], color=BLUE)
    straightness.set(xlabel="training step", ylabel="cosine of successive velocities")
    return Section(
        "Training",
        f"On {final['episodes']} held-out episodes, the finished model's error after {final['chunks']} chunks is "
        f"{final['error']:.3f} of that of “nothing changes”, and {final['shuffled_error']:.2f} with shuffled actions.",
        [picture(errors, "Held-out prediction error"), picture(straightness, "Straightness of latent paths")],
    )


DEFAULT = "default agent"


def success_section(results: Mapping[str, Mapping[str, Result]]) -> Section:
    """`results` is by suite, and then by row. Rows other than DEFAULT are costs under plain CEM."""
    suites = {}
    for suite, rows in results.items():
        first = next(iter(rows.values()))
        baselines = {name.replace("_", " "): rate(outcome.success) for name, outcome in first.baselines.items()}
        suites[suite] = {name: result.success for name, result in rows.items()} | baselines
    return Section(
        "Success",
        f"Every row faces the same {len(first.suite)} goals a suite, and agents see images only. A row that is named "
        "after a cost uses plain CEM. Intervals are 95% Wilson intervals.",
        [_bars(name, rates, len(baselines)) for name, rates in suites.items()],
        [["", *suites], *([name, *(str(rates[name]) for rates in suites.values())] for name in suites[suite])],
    )


def _bars(suite: str, rates: dict[str, Estimate], baselines: int) -> Picture:
    value, low, high = 100 * np.array([[r.value, r.low, r.high] for r in rates.values()]).T
    axes = new_plot(4.4, 2.4)
    colours = [BLUE] * (len(rates) - baselines) + [GREY] * baselines
    axes.barh(list(rates), value, xerr=[value - low, high - value], color=colours, capsize=3)
    axes.set(xlim=(0, 101), xlabel="goals reached (%)")
    axes.invert_yaxis()
    return picture(axes, f"The suite “{suite}”")


ATTEMPTS, FRAMES, TILE = 3, 6, 160


def attempts_section(result: Result, remark: str = "") -> Section:
    pictures, outcome, simulator = [], result.outcome, make_simulator(result.suite.env)
    for index in range(min(ATTEMPTS, len(result.suite))):
        steps = np.linspace(0, outcome.steps[index], FRAMES).astype(int)
        states = np.concatenate([outcome.paths[index, steps], result.suite.goals[index, None]])
        axes = new_plot(9, 1.6)
        axes.imshow(np.concatenate(list(simulator.observe(states, TILE, np.random.default_rng(0))), 1))
        axes.set_xticks(TILE * (np.arange(FRAMES + 1) + 0.5), [*(f"step {step}" for step in steps), "the goal"])
        axes.set_yticks([])
        pictures.append(picture(axes, "Reached" if outcome.success[index] else "Not reached"))
    text = f"The first goals of {result.suite.name}. The goal is the image on the right. {remark}".strip()
    return Section("Attempts", text, pictures, columns=1)


GRID, ZOOM, HEADER = 48, 2, 36


def telling_goal(worse: Result, better: Result) -> int:
    """Give the first goal that only `better` reaches, if there is one."""
    return int(np.argmax(better.outcome.success & ~worse.outcome.success))


def room_section(model: WorldModel, costs: Sequence[str], goal: np.ndarray) -> Section:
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
