"""Train a world model, then fit it.

Work in progress lives in `<out>.partial`: the frame cache and the latest checkpoint. `out` itself
appears only when the whole job is done.
"""

import gc
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch

from plannable.data.corpus import Corpus, Data
from plannable.data.store import fingerprint
from plannable.model import checkpoint
from plannable.model.world_model import WorldModel
from plannable.runtime import ranks
from plannable.runtime.files import MODEL, StrPath, check_free, exclusive, staged_folder
from plannable.runtime.progress import Progress, silent
from plannable.training.budget import Clock
from plannable.training.compiling import compiled_for_training
from plannable.training.config import TrainConfig
from plannable.training.job import Job
from plannable.training.workspace import Workspace


def train(
    data: Data,
    out: StrPath,
    config: TrainConfig | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    progress: Progress = silent,
) -> WorldModel:
    """Train on `data` and save to `out`. Under `torchrun` the ranks share each batch, and the first one saves."""
    config, out = config or TrainConfig(), Path(out)
    config.check()
    clock, corpus = Clock.start(config.minutes), Corpus.open(data)
    run = {"config": asdict(config), "data": fingerprint(corpus.keys)}
    with ranks.joined(device) as chosen, torch.random.fork_rng([]), ExitStack() as stack:
        leader = ranks.rank() == 0
        workspace = Workspace(out, run)
        if leader:
            stack.enter_context(exclusive(out))
        if resume and workspace.is_finished():
            return checkpoint.load(out, chosen)
        if resume and not overwrite:
            workspace.check_resumable()
        check_free(out, MODEL, overwrite, corpus.paths)
        stack.enter_context(workspace.opened(resume, overwrite))
        model = _trained(Job(corpus, config, chosen, workspace, progress if leader else silent), clock, leader)
        if leader:
            model.record["run"] = run
            with staged_folder(out, MODEL) as folder:
                checkpoint.save(model, folder)
            gc.collect()  # which unmaps the frame cache, since Windows and NFS remove no mapped file
            workspace.remove()
    return model


def _trained(job: Job, clock: Clock, leader: bool) -> WorldModel:
    with compiled_for_training(job.model):
        clock = job.train_jointly(clock)
    ranks.leave()
    if leader:
        job.finish(clock)
    return job.model
