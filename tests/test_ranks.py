import copy
import subprocess
import sys

import pytest
import reference
import torch
import torch.distributed as dist
from light import light

import plannable
from plannable import TrainConfig
from plannable.data.corpus import Corpus
from plannable.model import trainer as training
from plannable.model.recipe import changed
from plannable.runtime.progress import Budget
from plannable.training.objectives import OBJECTIVES
from plannable.training.train import build_model


def one_step(objective, batch):
    training.autocast = lambda device: torch.autocast("cpu", enabled=False)  # this is a process of its own
    trainer = training.Trainer(objective, 1e-3, 0.0, seed=0)
    (status,) = trainer.run(Budget(1), lambda step: batch)
    return status.losses, torch.cat([parameter.grad.flatten() for parameter in trainer.parameters])


def compare(rank, cases, rendezvous):
    torch.set_num_threads(1)
    wanted = [one_step(copy.deepcopy(objective), batch) for objective, batch in cases]
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    for (objective, batch), (losses, gradients) in zip(cases, wanted, strict=True):
        found = one_step(copy.deepcopy(objective), tuple(x[rank::2] for x in batch))
        assert found[0] == pytest.approx(losses, rel=1e-4), (found[0], losses)
        error = reference.relative_error(found[1], gradients)
        assert error < 1e-4, error
    dist.destroy_process_group()


def test_two_ranks_equal_one_process_on_the_same_batch(tiny_data, tmp_path):
    config, cases = TrainConfig(straighten=0.1), []
    recipe = changed(
        config.recipe(),
        {"model": {"predictor": {"heads": 2, "projector": 16}}, "training": {"shift": 0, "latent_noise": 0}},
    )  # two BatchNorms
    frames = torch.randint(256, (8, 4, 16, 16, 3), dtype=torch.uint8, generator=torch.manual_seed(0))
    for kind in OBJECTIVES.values():
        model = reference.randomised(build_model(Corpus.open(tiny_data), recipe))
        model.encoder.branches[0].adapt(lambda: frames.flatten(0, 1))
        cases.append((kind(model), (torch.randn(8, 15, 2), torch.ones(8, 2).bool(), frames)))
    torch.multiprocessing.spawn(compare, (cases, tmp_path / "rendezvous"), nprocs=2)


def test_torchrun_trains_one_model(tiny_data, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    options = ["--out", tmp_path / "model", "--steps", "25", "--batch", "8", "--device", "cpu", "--json"]
    options += ["--settings", *light(25).settings]
    done = subprocess.run([*launch, "-m", "plannable", "train", tiny_data.path, *options], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert len(done.stdout.splitlines()) == 1
    assert plannable.load(tmp_path / "model").record["steps"] == 25
