"""Memory over 1,000 replans of the 18M model, with a full history. The CPU gets a smaller search."""

import psutil
import torch

import plannable
from benchmarks import peer, planning
from benchmarks.timing import DEVICE, header, row


def main():
    cem = planning.PAPER if DEVICE.type == "cuda" else plannable.CEM(16, 2, 4, 5)
    agent = plannable.Agent(peer.both_models()[1], "latent", cem)
    images = peer.dataset()[0].observations["pixels"]
    agent.reset(images[-1])
    header("Replans", "Host (MB)", "GPU (MB)")
    for replan in range(1, 1001):
        for _ in range(5):
            agent.act(images[replan % len(images)])
        if replan in (20, 500, 1000):
            row(replan, psutil.Process().memory_info().rss >> 20, torch.cuda.memory_reserved() >> 20)
