"""The interface of a head, the frozen record of a model's heads, and the one function that fits them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Protocol, Self, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from plannable.model.latent_model import LatentModel
from plannable.model.recipe import Options, Recipe, Registry, changed
from plannable.model.table import LatentTable
from plannable.model.trainer import Objective, Trainer
from plannable.runtime.errors import PlannableError
from plannable.runtime.progress import Budget, Clock, Progress, silent

REGISTERED = Registry["type[Head]"]("head")


class Trained(Options):
    """The settings of a head that is trained by gradient descent."""

    steps: float = 1 / 3  # for each step of fitting, up to the recipe's `base_steps`
    later_steps: float = 0.0  # and for each beyond those
    priority: float = 0.4  # of each step, when heads share a time limit. Those that an agent needs have 1
    batch: int = 1024
    gpu_batch: int | None = None
    learning_rate: float = 1e-3
    weight_decay: float = 1e-4
    muon: bool = False  # whether it takes the recipe's steps of Muon, which pay only where there is much to learn


class Head(nn.Module):
    """A part that is derived from a model's frozen networks. A subclass with a `name` can be listed in a recipe.

    It is saved as its settings, its tensors and `shape`, which holds the further arguments of its constructor.
    """

    name: ClassVar[str] = ""
    needs_actions: ClassVar[bool] = True
    figures: Mapping[str, float] = {}  # what it measured on held-out episodes while it was fitted

    class Settings(Options):
        """Its fields are saved with the model."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            REGISTERED.add(cls.name, cls)

    def __init__(self, settings: Any, **shape: Any) -> None:
        super().__init__()
        self.settings, self.shape = settings, shape

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: "Fitting") -> Self | None:
        """Make a new head and change nothing else. None says that the data lacks what this head needs."""
        raise NotImplementedError

    @classmethod
    def is_wanted(cls, table: LatentTable, previous: "Heads") -> bool:
        """One that is not takes no share of the time."""
        return bool(table.corpus.is_active.any()) or not cls.needs_actions

    @classmethod
    def settings_from(cls, given: Mapping[str, Any] | None) -> Any:
        return changed(cls.Settings(), given or {}, f".heads.{cls.name}")

    def hot_layers(self) -> nn.Module | None:
        """Name the layers that a search calls so often that they are worth optimising for inference."""
        return None


@dataclass(frozen=True)
class Heads:
    """A model's heads, by their classes: `heads[Memory]` is the memory, and `Memory in heads` asks if there is one."""

    by_name: Mapping[str, Head] = field(default_factory=dict)
    advice: str = "Run `plannable fit MODEL DATA`."  # for whoever asks for one that is missing

    def __getitem__[H: Head](self, kind: type[H]) -> H:
        if kind not in self:
            raise PlannableError(f"This model has no fitted '{kind.name}'. {self.advice}")
        return cast(H, self.by_name[kind.name])

    def get[H: Head](self, kind: type[H]) -> H | None:
        return cast("H | None", self.by_name.get(kind.name))

    def __contains__(self, kind: type[Head]) -> bool:
        return kind.name in self.by_name

    def __iter__(self) -> Iterator[Head]:
        return iter(self.by_name.values())

    def __len__(self) -> int:
        return len(self.by_name)

    def plus(self, *heads: Head) -> "Heads":
        """Make a record with these as well, each in place of any of its kind."""
        return replace(self, by_name={**self.by_name, **{head.name: head for head in heads}})


class Train(Protocol):
    def __call__(self, objective: Objective, rate: float = 1.0) -> None:
        """Minimise a loss as the head's `Trained` settings say, at `rate` times their learning rate."""


@dataclass(frozen=True)
class Fitting:
    """What a head may use while it is fitted, beside the model and the table."""

    held: LatentTable  # episodes that the networks never saw
    heads: Heads  # those that were fitted before it
    previous: Heads  # what an update starts from, and otherwise empty
    train: "Train"
    labels: Any = None  # what the caller wants it fitted to, in place of the log's own


def spelt_out(recipe: Recipe) -> Recipe:
    """Check the settings of a recipe's heads, and write their defaults into it."""
    given = {name: x for name, x in recipe.heads.items() if x is not None}
    return changed(recipe, {"heads": {name: vars(REGISTERED[name].settings_from(x)) for name, x in given.items()}})


def fit_heads(
    model: LatentModel,
    table: LatentTable,
    held: LatentTable,
    steps: int,
    names: Iterable[str] | None = None,
    *,
    heads: Heads | None = None,
    previous: Heads | None = None,
    labels: Any = None,
    seed: int = 0,
    clock: Clock | None = None,
    progress: Progress = silent,
) -> Heads:
    """Return `heads` with those of the model's recipe, or with `names`, fitted afresh.

    Each starts from the seed, so its weights do not depend on which others are fitted. They share the clock's time in
    proportion to their steps and priorities, and leave some of it for what follows.
    """
    recipe, heads, clock = model.recipe, heads or Heads(), clock or Clock(math.inf)
    names = [name for name, given in recipe.heads.items() if given is not None] if names is None else names
    previous = previous or Heads()
    kinds = [kind for kind in map(REGISTERED.__getitem__, names) if labels or kind.is_wanted(table, previous)]
    settings = [kind.settings_from(recipe.heads.get(kind.name)) for kind in kinds]
    first = min(steps, recipe.fitting.base_steps)
    counts = [x.steps * first + x.later_steps * (steps - first) if isinstance(x, Trained) else 0 for x in settings]
    claims = [count and count * x.priority for count, x in zip(counts, settings, strict=True)]

    def train(index: int, objective: Objective, rate: float = 1.0) -> None:
        own, share = settings[index], claims[index] / (sum(claims[index:]) + steps / 10)
        optimiser = replace(recipe.optimiser, muon=recipe.optimiser.muon * own.muon)
        trainer = Trainer(objective, rate * own.learning_rate, own.weight_decay, seed, optimiser)
        trainer.finish(Budget(math.ceil(counts[index]), clock.share(share)), f"fit {kinds[index].name}", progress)

    for index, kind in enumerate(kinds):
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(seed)
            fitting = Fitting(held, heads, previous, partial(train, index), labels)
            head = kind.fit(model, table, settings[index], fitting)
        if head is not None:
            heads = heads.plus(head.to(model.device).eval().requires_grad_(False))
    return heads


class GoalObjective(Objective):
    """The base of losses between a latent and a goal. Planners hand heads predictions, so half of a batch is those."""

    def __init__(self, head: Any, table: LatentTable) -> None:
        super().__init__()
        self.head = head.to(table.latents.device)
        self.settings = head.settings
        self.table = table
        table.imagined  # noqa: B018, so that no step has to make them
        self.batch = (table.latents.is_cuda and self.settings.gpu_batch) or self.settings.batch

    def sources(self, rows: Int[Tensor, "n"], table: LatentTable | None = None) -> Float[Tensor, "n latent"]:
        half, table = len(rows) // 2, table or self.table
        return torch.cat([table.latents[rows[:half]], table.imagined[rows[half:]]])
