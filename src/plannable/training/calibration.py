"""Fit the noise and the decoder on training episodes, then calibrate them and the ceiling on held-out ones."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from plannable.model.config import MAX_CHUNKS
from plannable.model.decoder import SensorDecoder
from plannable.model.memory import Memory
from plannable.model.noise import DROPOUT, NoiseHead
from plannable.model.surprise import Surprise
from plannable.model.uncertainty import Uncertainty
from plannable.model.world_model import WorldModel
from plannable.runtime.devices import autocast
from plannable.training.loop import Losses, Objective
from plannable.training.table import LatentTable, affordable, draw

BATCH = 512
CALIBRATED_CHUNKS = 5
QUANTILE, MARGIN = 0.995, 1.5  # a signal's limit is this multiple of this quantile over held-out rollouts
RANGE_LIMIT = 0.15**2  # an action may pass the logged range by this many deviations, squared
UNTRIED = 1e3  # stands for the action where too few steps follow to make a chunk
RADIUS = 4.0  # of `Uncertainty.radius`, in units of the typical squared distance to nearby frames
LEVEL = 0.9  # at which bands are calibrated


@torch.no_grad()
def transitions(model: WorldModel, table: LatentTable, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A sample of latents, the chunks that leave them, the changes that follow, and the errors of predicting those."""
    rows = table.windows(table.most_chunks(table.history) + 1, affordable(model, count))
    with autocast(model.device):
        predicted = [
            model.predict(table.state(some[:, :-1]), table.chunks(some[:, -2:-1])) for some in rows.split(1024)
        ]
    before, after = table.latents[rows[:, -2]], table.latents[rows[:, -1]]
    return before, table.chunks(rows[:, -2]), after - before, after - torch.cat(predicted)[:, 0]


class NoiseObjective(Objective):
    def __init__(self, model: WorldModel, table: LatentTable) -> None:
        super().__init__()
        self.data = transitions(model, table, 50_000)
        self.head = NoiseHead(model.config.latent, self.data[1].shape[1]).to(model.device)
        self.head.unit.fill_(self.data[3].square().mean().sqrt() + 1e-6)

    def forward(self) -> Losses:
        picks = torch.randint(len(self.data[0]), (BATCH,), device=self.data[0].device)
        latents, chunks, changes, residuals = (x[picks] for x in self.data)
        features = self.head(latents, chunks)
        return {
            "likelihood": self.head.negative_log_likelihood(features, residuals).mean() / latents.shape[1],
            "change": F.mse_loss(self.head.change(F.dropout(features, DROPOUT)), changes),
        }


class DecoderObjective(Objective):
    def __init__(self, model: WorldModel, table: LatentTable, sensors: dict[str, int]) -> None:
        super().__init__()
        self.head = SensorDecoder(model.config.latent, sensors).to(model.device)
        self.latents, self.readings = table.latents, table.readings(sensors)
        self.rows = torch.arange(len(table), device=model.device)
        self.head.standardise.adapt(self.readings)

    def forward(self) -> Losses:
        rows = draw(self.rows, BATCH)
        with torch.autocast(rows.device.type, enabled=False):  # bands can be narrower than bfloat16's steps
            return {
                "readings": F.mse_loss(self.head.layers(self.latents[rows]), self.head.standardise(self.readings[rows]))
            }


@torch.no_grad()
def remember(model: WorldModel, table: LatentTable) -> tuple[Memory, Uncertainty]:
    """The memory of a table, and the range of its actions. The limits are not calibrated yet."""
    uncertainty = Uncertainty(model.action_block, model.config.action_width).to(model.device)
    tried = table.latents.new_full((len(table), model.config.action_width), UNTRIED)
    lows, highs, roughest = [], [], []
    for rows in table.acted_starts(1).split(16_384):
        chunks = table.chunks(rows).nan_to_num(0)
        steps = uncertainty.steps(chunks)
        tried[rows] = steps.mean(1)
        lows.append(steps.amin((0, 1)))
        highs.append(steps.amax((0, 1)))
        roughest.append(uncertainty.roughness(chunks).max())
    uncertainty.tried_range.copy_(torch.stack([torch.stack(lows).amin(0), torch.stack(highs).amax(0)]))
    uncertainty.roughest.copy_(torch.stack(roughest).max())
    lengths = torch.tensor(table.corpus.lengths)
    episodes = torch.tensor(table.numbers)
    return Memory.build(table.latents, tried, table.actions, lengths, episodes), uncertainty


@torch.no_grad()
def calibrate(model: WorldModel, train: LatentTable, held: LatentTable) -> dict[str, float]:
    """Scale the noise to held-out errors, and set the limits. Returns what the result does on those episodes."""
    noise, memory, uncertainty = (model.part(name) for name in ("noise", "memory", "uncertainty"))

    def typical_surprise(latents: Tensor, chunks: Tensor, _: Tensor, residuals: Tensor) -> Tensor:
        """A median, since the rare large errors in unfamiliar states are epistemic rather than noise."""
        return (residuals.square().mean(1) / noise.variance(noise(latents, chunks))).median() + 1e-12

    latents, _, changes, residuals = unseen = transitions(model, held, 4096)
    noise.unit *= (typical_surprise(*unseen) / typical_surprise(*transitions(model, train, 4096))).sqrt()
    around = memory.nearby(latents[:512])[0]
    uncertainty.radius.copy_(RADIUS * (around - latents[:512, None]).square().mean((1, 2)).median() + 1e-8)
    uncertainty.goal_radius.copy_(torch.maximum(changes.square().mean(1).median() / 4, 2 * residuals.square().mean()))

    rows = held.windows(held.most_chunks(held.history - 1 + CALIBRATED_CHUNKS) + 1, affordable(model, 4096))
    signals = torch.cat([_signals(model, held, some) for some in rows.split(512)]).amax(1)
    uncertainty.limits.copy_(MARGIN * signals.quantile(QUANTILE, 0).clamp_min(1e-7))
    uncertainty.limits[-1].clamp_(min=RANGE_LIMIT)
    if "decoder" in model.fitted and (sensed := held.having(model.config.sensors)):
        _calibrate_bands(model, sensed)
    model.fitted["surprise"] = calibrate_surprise(model, held)
    refused = (signals > uncertainty.limits).any(1).float().mean().item()
    return {"ceiling": uncertainty.ceiling.item(), "refused": refused}


@torch.no_grad()
def calibrate_surprise(model: WorldModel, held: LatentTable) -> Surprise:
    surprise = Surprise(held.history).to(model.device)
    for frames in range(1, held.most_chunks(held.history) + 1):
        rows = held.windows(frames + 1, affordable(model, 8192))
        surprise.calibrate(frames, torch.cat([model.last_miss(held.state(some)) for some in rows.split(1024)]))
    return surprise


def _signals(model: WorldModel, table: LatentTable, rows: Int[Tensor, "n frames"]) -> Float[Tensor, "n chunks signals"]:
    """From a start with its whole history, as an agent has at all but its first decisions."""
    known = min(table.history, rows.shape[1] - 1)
    state, chunks = table.state(rows[:, :known]), table.chunks(rows[:, known - 1 : -1])
    return model.signals(state, chunks, model.predict(state, chunks))


def _calibrate_bands(model: WorldModel, held: LatentTable) -> None:
    """Conformal widening: by how much each band has to stretch for LEVEL of the outcomes to fall inside."""
    decoder = model.part("decoder")
    readings = held.readings(decoder.sensors)
    generator = torch.Generator(model.device).manual_seed(0)
    decoder.error.copy_((decoder(held.latents) - readings).square().mean(0).sqrt())
    longest = held.most_chunks(MAX_CHUNKS)
    widening = torch.ones_like(decoder.widening)
    for chunks, count in ((longest, 192), (min(longest, CALIBRATED_CHUNKS), 1024)):
        stretches = []
        for rows in held.windows(chunks + 1, affordable(model, count)).split(16):
            normal = model.draw_noise((len(rows), 128, chunks), generator)
            futures = model.futures(held.state(rows[:, :1]), held.chunks(rows[:, :-1]), normal)
            low, median, high = decoder.bands(futures, LEVEL, generator)
            miss = readings[rows[:, 1:]] - median
            stretches.append(miss.abs() / torch.where(miss > 0, high - median, median - low).clamp_min(1e-12))
        widening[:chunks] = torch.cat(stretches).quantile(LEVEL, 0)
    widening[longest:] = widening[longest - 1]
    decoder.widening.copy_(widening)
