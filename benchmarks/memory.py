"""A memory of TwoRoom frames as it grows to a million: queries, their recall, and the cost of uncertainty."""

import numpy as np
import torch

from benchmarks.decision import small_model
from benchmarks.timing import DEVICE, header, median_seconds, row, show
from plannable.envs.tworoom import TwoRoom
from plannable.heads.memory import Memory


@torch.no_grad()
def main():
    model, room, rng = small_model()[0], TwoRoom(), np.random.default_rng(0)
    blocks = [model.encode(room.observe(room.sample_states(10_000, rng), 32, rng)).latent for _ in range(101)]
    queries, chunks = blocks.pop()[:100], torch.zeros(100, 5, 10, device=DEVICE)
    states, before = model.begin(queries), model.heads
    path = model.predict(states, chunks)
    header("Frames", "`similar`, 10 episodes", "Recall@10", "Uncertainty of 100 rollouts")
    for frames in (10_000, 100_000, 1_000_000):
        latents, episodes = torch.cat(blocks)[:frames], torch.arange(frames // 100)
        blank = latents.new_zeros(frames, 2)
        memory = Memory.build(Memory.Settings(), latents, blank, blank, torch.full_like(episodes, 100), episodes)
        model.heads = before.plus(memory)
        exact = [
            (latents.half().float() - query).square().sum(1).topk(10, largest=False).indices for query in queries[:30]
        ]
        recall = np.mean(
            [torch.isin(memory.nearest(q, 10)[0], e).sum().item() / 10 for q, e in zip(queries, exact, strict=False)]
        )
        query = median_seconds(lambda: [model.similar(states[i], 10) for i in range(100)], 1) / 100
        row(
            f"{frames:,}",
            show(query),
            f"{recall:.3f}",
            show(median_seconds(lambda: model.ood_score(states, chunks, path), 1)),
        )
    model.heads = before
