"""One training step of the 18M model on windows of 4 frames, with the batch on the device."""

import torch

import plannable
from benchmarks import peer
from benchmarks.timing import DEVICE, header, median_seconds, row, seconds, show
from plannable.data.corpus import Corpus
from plannable.model.trainer import Trainer
from plannable.runtime.devices import fast_dtype
from plannable.training.objectives import LeWMObjective
from plannable.training.train import build_model, compiled_for_training

BATCH = 128 if DEVICE.type == "cuda" else 8


def peer_step(images):
    model = peer.new_model().to(DEVICE).train()
    sigreg = peer.module("wm.loss").SIGReg().to(DEVICE)
    optimiser = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=1e-3, fused=True)
    batch = {"pixels": peer.pixels(images), "action": torch.randn(BATCH, 4, 10, device=DEVICE)}

    def step():
        optimiser.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, fast_dtype(DEVICE) == torch.bfloat16):
            encoded = model.encode(dict(batch))
            latents = encoded["emb"]
            predicted = model.predict(latents[:, :3], encoded["act_emb"][:, :3])
            loss = (predicted - latents[:, 1:]).square().mean() + 0.09 * sigreg(latents.transpose(0, 1))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    return step


def our_trainer():
    config = plannable.TrainConfig("lewm")
    model = build_model(Corpus.open(peer.dataset()), config.recipe()).to(DEVICE)
    return Trainer(LeWMObjective(model).train(), 5e-5, 1e-3, 0)


def measure(step):
    warm_up = sum(seconds(step) for _ in range(3))
    return median_seconds(lambda: [step() for _ in range(3)]) / 3, warm_up


def main():
    images = torch.randint(256, (BATCH, 4, 224, 224, 3), dtype=torch.uint8, device=DEVICE)
    actions, trainer = torch.randn(BATCH, 15, 2, device=DEVICE), our_trainer()
    has = torch.ones(BATCH, 2, dtype=torch.bool, device=DEVICE)
    theirs, _ = measure(peer_step(images))
    with compiled_for_training(trainer.objective):
        ours, warm_up = measure(lambda: trainer.update(actions, has, images))
    header("Windows", "Peer", "Ours", "Ratio", "Our first three steps")
    row(BATCH, show(theirs), show(ours), f"{theirs / ours:.1f}x", show(warm_up))
