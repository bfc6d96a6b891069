"""Collective operations that also hold, trivially, in a single process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plannable.runtime.devices import pick_device


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / world_size()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _Mean.apply(gradients[0])


def global_mean(x: Tensor) -> Tensor:
    """Give the mean of `x` over the ranks, with gradients flowing back to each of them."""
    return _Mean.apply(x) if world_size() > 1 else x


def from_first_rank(x: Tensor) -> Tensor:
    if world_size() > 1:
        dist.broadcast(x, 0)
    return x


@contextmanager
def joined(device: str) -> Iterator[torch.device]:
    """Join the process group that `torchrun` describes, if any, and yield this rank's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield pick_device(device)
        return
    if device.startswith("cuda") or (device == "auto" and torch.cuda.is_available()):
        device, local = f"cuda:{os.environ['LOCAL_RANK']}", int(os.environ["LOCAL_RANK"])
        if local < torch.cuda.device_count():  # before anything allocates, or every rank would hold memory on GPU 0
            torch.cuda.set_device(local)
    chosen = pick_device(device)
    dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
    try:
        yield chosen
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def shared(value: Any) -> Any:
    """Give the first rank's `value`."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, 0)
    return box[0]


def wait() -> None:
    if world_size() > 1:
        dist.barrier()


def leave() -> None:
    """Carry on alone, once the shared work is done."""
    if world_size() > 1:
        wait()
        dist.destroy_process_group()
