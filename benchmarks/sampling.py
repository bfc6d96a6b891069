"""Batches of 128 windows of 4 frames from disk, with a warm page cache. The peer also gets loader workers."""

import os

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

import plannable
from benchmarks import peer
from benchmarks.timing import SCRATCH, header, median_seconds, row
from plannable.data.corpus import Corpus
from plannable.model.recipe import Training
from plannable.training.batches import WindowBatches

BATCH, BATCHES = 128, 4
FORMATS = {"HDF5": ("hdf5", ".h5"), "Lance": ("lance", ".lance"), "Folder": ("folder", "")}


def peer_rate(name, data, size):
    module, suffix = FORMATS[name]
    kind = getattr(peer.module(f"data.formats.{module}"), name)
    path = SCRATCH / f"{module}{size}{suffix}"
    with kind.open_writer(path) as writer:
        for episode in data:
            writer.write_episode({"pixels": list(episode.observations["pixels"][:-1]), "action": list(episode.actions)})
    windows, times = kind.open_reader(path, frameskip=5, num_steps=4), []
    for workers in (0, min(os.cpu_count(), 8)):
        sampler = RandomSampler(windows, replacement=True, num_samples=10**7)
        batches = iter(DataLoader(windows, BATCH, sampler=sampler, num_workers=workers))
        count = BATCHES * max(workers, 1)
        for _ in range(count):  # past the start-up, and past what the workers read ahead
            next(batches)
        times.append(median_seconds(lambda b=batches, n=count: [next(b) and None for _ in range(n)], 2.0) / count)
        del batches
    return BATCH / min(times)


def main():
    header("Frame size", *(f"Peer, {name}" for name in FORMATS), "Ours", "Ratio to the fastest")
    for size in (64, 224):
        data = plannable.collect("tworoom", SCRATCH / f"windows{size}", 50, image_size=size)
        corpus, steps = Corpus.open(data), iter(range(10**7))
        batches = WindowBatches(corpus, Training(batch=BATCH), 5, 0, torch.device("cpu"))
        ours = (
            BATCH * BATCHES / median_seconds(lambda b=batches, s=steps: [b(next(s)) and None for _ in range(BATCHES)])
        )
        theirs = [peer_rate(name, data, size) for name in FORMATS]
        row(size, *(f"{rate:,.0f} windows/s" for rate in (*theirs, ours)), f"{ours / np.max(theirs):.1f}x")
