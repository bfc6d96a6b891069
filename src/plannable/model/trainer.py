"""The one training loop. An objective returns named losses; this weights them and steps.

A step's randomness depends on the seed and the step's number alone, so a resumed run needs only
the weights and the optimiser's moments to continue exactly.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from plannable.model.muon import Muon, suits
from plannable.model.recipe import Optimiser
from plannable.runtime import ranks
from plannable.runtime.devices import autocast, graphed
from plannable.runtime.errors import require
from plannable.runtime.process import expect_large_blocks
from plannable.runtime.progress import Budget, Progress

REPORT_EVERY = 20  # steps between looks at the losses, each of which waits for the device
COOL_FROM = 0.7  # the point of the schedule from which a run that has overfitted ends

Losses = dict[str, Tensor]
Batches = Callable[[int], tuple[Tensor, ...]]
"""The objective's arguments at a given step."""


class Objective(nn.Module):
    """`forward` takes a batch and returns `Losses`. A loss that `weights` does not name counts once."""

    weights: Mapping[str, float] = {}
    has_overfitted = False  # which `pause` may set, so that a run cools down and ends

    def after_step(self) -> None:
        """This runs after each update of the parameters."""

    def pause(self) -> None:
        """This runs every few steps, and may wait for the device."""


def mean_where(values: Tensor, counted: Tensor, axis: int | None = None) -> Tensor:
    """Give this rank's part of the mean over the counted values of all ranks."""
    return (values * counted).mean(axis) / ranks.global_mean(counted.float().mean()).clamp_min(1e-6)


@dataclass(frozen=True)
class Status:
    step: int
    done: float
    losses: Mapping[str, float]

    def __str__(self) -> str:
        return f"step {self.step}, " + ", ".join(f"{name} {value:.3g}" for name, value in self.losses.items())


class Trainer:
    def __init__(
        self, objective: Objective, rate: float, decay: float, seed: int, settings: Optimiser | None = None
    ) -> None:
        self._settings = settings = settings or Optimiser()
        expect_large_blocks()
        self.objective, self.peak_rate, self.seed = objective, rate, seed
        self.parameters = [p for p in objective.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        self.step, self.done = 0, 0.0
        self._rate = torch.tensor(rate, device=self.device)  # a tensor, so that a graph sees it change
        matrices = [p for p in self.parameters if settings.muon and suits(p)]
        others = [p for p in self.parameters if not (settings.muon and suits(p))]
        groups = [
            {"params": [p for p in others if p.ndim > 1], "weight_decay": decay},
            {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimisers = {
            "moments": torch.optim.AdamW(
                groups, self._rate, settings.betas, fused=True, capturable=self.device.type == "cuda"
            ),
            "momenta": Muon(matrices, self._rate, decay, settings.muon, settings.momentum),
        }
        self._names: list[str] = []
        alone = ranks.world_size() == 1
        self._forward = objective if alone else nn.parallel.DistributedDataParallel(objective)
        self._capture()

    def _capture(self) -> None:
        self._graphed = graphed(self._update, self.device)

    def update(self, *batch: Tensor) -> tuple[Tensor, ...]:
        """Take one step. With several ranks it is never captured, since they wait for one another."""
        return (self._graphed if self._forward is self.objective else self._update)(*batch)

    def run(self, budget: Budget, batches: Batches = lambda step: ()) -> Iterator[Status]:
        """Train until the budget is spent, with a pause every few steps and at the end.

        Time that the caller spends in a pause counts. After a resume, `budget.seconds` is what remains.
        """
        began, before = time.monotonic(), self.done if budget.steps == math.inf else 0.0
        while self.done < 1:
            self.objective.train()
            self._reseed()
            self._rate.fill_(self.peak_rate * self._schedule())
            (losses,) = self.update(*batches(self.step))
            self.step += 1
            done = before + (1 - before) * budget.used(self.step, time.monotonic() - began)
            self.done = done if budget.seconds == math.inf else self._agreed(done)
            if self.step % REPORT_EVERY == 0 or self.done >= 1:
                values = dict(zip(self._names, ranks.global_mean(losses).tolist(), strict=True))
                require(
                    all(map(math.isfinite, values.values())),
                    f"Training diverged by step {self.step} (losses: {values}). Lower --learning-rate.",
                )
                self.objective.eval().pause()
                yield Status(self.step, min(self.done, 1.0), values)

    def finish(self, budget: Budget, task: str, progress: Progress) -> None:
        """Run an objective that draws its own batches."""
        for status in self.run(budget):
            progress(task, status.done, str(status))
            if self.objective.has_overfitted and status.done < COOL_FROM - 0.05:
                return self.finish(Budget(math.ceil(self.step / COOL_FROM), budget.seconds / 2), task, progress)

    def state(self) -> dict[str, Tensor]:
        return {
            **{f"objective/{name}": value for name, value in self.objective.state_dict().items()},
            **{
                f"{kind}/{index}/{name}": value
                for kind, optimiser in self.optimisers.items()
                for index, held in optimiser.state_dict()["state"].items()
                for name, value in held.items()
            },
            "position": torch.tensor([self.step, self.done], dtype=torch.float64),
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        weights = {}
        moments: dict[str, dict[int, dict[str, Tensor]]] = {kind: {} for kind in self.optimisers}
        for key, value in state.items():
            match key.split("/"):
                case ["objective", name]:
                    weights[name] = value
                case [kind, index, name]:
                    moments[kind].setdefault(int(index), {})[name] = value
        self.objective.load_state_dict(weights)
        for kind, optimiser in self.optimisers.items():
            optimiser.load_state_dict({**optimiser.state_dict(), "state": moments[kind]})
            for group in optimiser.param_groups:
                group["lr"] = self._rate  # loading copied it
        self._capture()  # the optimiser's moments have moved
        self.step, self.done = int(state["position"][0]), state["position"][1].item()

    @torch.enable_grad()
    def _update(self, *batch: Tensor) -> tuple[Tensor]:
        for parameter in self.parameters:
            parameter.grad = None
        with autocast(self.device):
            losses = self._forward(*batch)
        self._names = list(losses)
        torch.stack([self.objective.weights.get(name, 1.0) * x for name, x in losses.items()]).sum().backward()
        nn.utils.clip_grad_norm_(self.parameters, self._settings.clip, foreach=self.device.type != "mps")
        for optimiser in self.optimisers.values():
            optimiser.step()
        self.objective.after_step()
        return (torch.stack([loss.detach() for loss in losses.values()]),)

    def _schedule(self) -> float:
        return min(self.done / self._settings.warm_up + 0.02, 1) * (
            0.01 + 0.99 * math.cos(math.pi / 2 * self.done) ** 2
        )

    def _reseed(self) -> None:
        seed = hash((self.seed, self.step, ranks.rank())) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def _agreed(self, done: float) -> float:
        """Ranks must stop at the same step, so they all follow the first one's clock."""
        if ranks.world_size() == 1:
            return done
        return ranks.from_first_rank(torch.tensor(done, device=self.device)).item()
