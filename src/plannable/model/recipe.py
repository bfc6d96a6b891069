"""The shape of a world model, and its recipe: every setting that shapes a model or a plan. A model saves both.

The settings of an encoder or a head are declared beside its code, and the recipe holds them under its name.
Nothing here needs torch.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from types import UnionType
from typing import Any, cast, dataclass_transform, get_args, get_origin

from plannable.data.episode import Kind, is_image
from plannable.runtime.errors import PlannableError, require

MAX_CHUNKS = 16  # The model refuses every prediction further ahead, and no planner uses one.
MAX_HISTORY = 8
PLACES = 128  # that stand for a task. Each is a latent, and the steps that it falls short of the best one by


@dataclass_transform(frozen_default=True)
class Options:
    """Each subclass is a frozen dataclass of settings, which all have defaults and are saved with the model."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class PredictorConfig(Options):
    history: int = 1  # frames that a prediction attends to
    width: int = 128
    depth: int = 2
    hidden: int = 256  # of each block's MLP
    heads: int = 0  # 0 leaves attention out, and a history then enters as the motion that led to each frame
    head_width: int = 32
    dropout: float = 0.0
    action_hidden: int = 128
    projector: int = 0  # the hidden width of LeWM's output projector; 0 predicts the latent's change instead
    waves: int = 0  # Fourier features of the latent
    null_action: bool = False  # whether it has a learned token for "the actions are unknown"
    followed: tuple[int, ...] = ()  # for each of the latent's first values, the absolute target that it follows


@dataclass(frozen=True)
class ModelConfig:
    modalities: Mapping[str, tuple[int, ...]]  # what the encoder takes: (height, width, 3), or the width of a row
    action_width: int  # of one raw action
    action_block: int = 5  # raw actions per chunk
    latent: int = 32
    encoders: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # each modality's "name" and settings
    projector: int = 256  # hidden width
    predictor: PredictorConfig = PredictorConfig()
    audio: tuple[str, ...] = ()  # the modalities that are sound
    text: tuple[str, ...] = ()  # and those that are text
    novelty: bool = False  # whether the latent's last value says how unusual the observation is
    fills: bool = False  # whether it can do without some of its modalities

    def kind(self, name: str) -> Kind:
        if is_image(self.modalities[name]):
            return "image"
        return "audio" if name in self.audio else "text" if name in self.text else "sensors"

    @property
    def chunk(self) -> int:
        return self.action_block * self.action_width

    @property
    def sensors(self) -> dict[str, int]:
        """The width of each modality that is a vector."""
        return {name: shape[0] for name, shape in self.modalities.items() if self.kind(name) == "sensors"}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "ModelConfig":
        nested: dict[str, Any] = {
            "modalities": {name: tuple(shape) for name, shape in content["modalities"].items()},
            **{kind: tuple(content.get(kind, ())) for kind in ("audio", "text")},
            "predictor": changed(PredictorConfig(), content["predictor"]),
        }
        return cls(**{**content, **nested})


Settings = Mapping[str, Any]


class Architecture(Options):
    action_block: int = 5  # raw actions per chunk
    latent: int | None = None  # None takes `widest_latent`, or the width of the input if that is less
    widest_latent: int = 32
    exact_sensors: bool = False  # whether readings that follow targets join the latent unchanged, beyond that width
    projector: int = 256  # hidden width
    predictor: PredictorConfig = PredictorConfig()


class Optimiser(Options):
    """AdamW (Loshchilov and Hutter, 2019) runs under a cosine schedule, for the networks and for every head."""

    muon: float = 0.0  # Above 0, matrices take Muon's steps instead, of this size over the learning rate.
    momentum: float = 0.95  # of Muon
    betas: tuple[float, float] = (0.9, 0.98)
    warm_up: float = 0.03  # of the run
    clip: float = 1.0  # the largest norm of a gradient


class Training(Options):
    objective: str = "lewm"
    steps: int = 3000
    batch: int = 128
    cpu_batch: int | None = None  # takes its place where there is no CUDA device
    frames: int = 4  # per window, unless the history or the rollout needs more
    longest_gap: int = 0  # steps by which a window's last frame may follow the one before, if not by a chunk
    history_pays: float | None = None  # The history is dropped unless it cuts the held-out error to this share.
    active_share: float = 0.25  # of a batch, which windows with actions keep however many passive ones there are
    held_out: float = 0.1
    learning_rate: float = 2e-3
    weight_decay: float = 0.01
    weights: Mapping[str, float] = field(default_factory=lambda: {"sigreg": 0.09, "fill": 0.1})  # of the named losses
    directions: int = 64  # of SIGReg
    latent_noise: float = 0.1  # the deviation of the noise in the bottleneck
    action_values: float = 12.0  # that a chunk counts as in the inverse loss, however many it has
    quadrature: tuple[int, float] = (17, 3.0)  # the knots of SIGReg's integral, and how far they reach
    rollout: int = 0  # chunks of the rollout loss while the encoder trains
    stop_gradient: bool = False
    shift: int | None = None  # in pixels. None takes `small_shift` below `small_dataset` frames, and otherwise 0
    small_shift: int = 2
    small_dataset: int = 50_000
    refine: float = 0.7  # steps of rollout training on frozen latents, per step of joint training
    refine_batch: int | None = None  # None takes twice the batch
    refine_chunks: int = 5
    refine_share: float = 0.35  # of the time that is left, under a time limit
    refine_rate: float = 1e-3
    fill_steps: int = 800  # the most that the filler takes on frozen features,
    fill_frames: int = 8000  # of so many frames
    checks: int = 10  # held-out measurements after the one at step 0, and twice as many under a time limit
    overfit_rise: float = 1.15  # A timed run ends early at this held-out error over its lowest,
    overfit_gap: float = 4.0  # if that is also so many times the training error.
    cool_from: float = 0.75  # It then goes on from its best weights, at this point of the schedule.
    later_stages: tuple[float, float] = (0.25, 0.55)  # their share of a time limit, below and above `large_dataset`
    large_dataset: int = 400_000


class FitSize(Options):
    frames_per_step: int = 10  # The steps grow with the data, from `base_steps` to `most_steps`.
    base_steps: int = 3000
    most_steps: int = 40_000
    per_training_step: float = 4.0  # the most steps for each of joint training
    held_out_frames: int = 50_000
    encoding_work: float = 3e13  # operations on a CPU, or about 5 minutes, which bounds a slow encoder's frames
    imagined_chunks: int = 3  # Heads also train on predictions from up to so many chunks before,
    imagined_windows: int = 30_000  # in so many windows.
    judged_starts: int = 32  # at which the agent is compared with the log,
    steps_per_start: int = 70  # and no more than one for so many steps of fitting
    worse: float = 0.25  # of "nothing changes". Data on which the error doubles, and rises so much, is another world's


STRATEGIES: dict[str, Settings] = {
    "auto": dict(
        samples=48,
        iterations=2,
        elites=6,
        survivors=1,
        horizon=6,
        spread=0.6,
        scales=True,
        proposals=48,
        patience=2.5,
        trust=64.0,
        precision=1.0,
        checked=2,
        adapts=True,
    ),
    "reward": dict(
        samples=48,
        iterations=3,
        elites=6,
        survivors=1,
        horizon=3,
        spread=1.5,
        scales=True,
        proposals=48,
        trust=64.0,
        checked=2,
        adapts=True,
    ),
    "cem": dict(samples=128, iterations=4, elites=12, horizon=3),
    "lookahead": dict(samples=128, iterations=3, elites=12, horizon=6),
    "guided": dict(samples=64, iterations=2, elites=8, horizon=8, spread=0.1, proposals=128),
    "hierarchical": dict(samples=96, iterations=3, elites=10, subgoals=True),
    "guided_hierarchical": dict(samples=48, iterations=2, elites=8, spread=0.2, proposals=48, subgoals=True),
    "prior": {"search": None, "proposals": 1},
    **{name: {"search": name} for name in ("icem", "mppi", "mcts", "gradient", "gauss_newton")},
}


class Search(Options):
    planner: str | None = None  # None takes `auto` with `reach`, or what the model has heads for
    cost: str | None = None
    strategies: Mapping[str, Settings] = field(default_factory=STRATEGIES.copy)  # each of a "search", by default CEM
    proposal_noise: float = 0.75  # of a mode's own deviation
    directness_power: float = 6.0  # Implausibility counts for the directness of the data, to this power,
    each_target: float = 1 / 3  # or with absolute targets for so much for each value of an action.
    careful_iterations: int = 2  # The second search, which follows a refused plan, is no larger than this.
    careful_samples: int = 64
    mild: float = 10.0  # A plan whose OOD score is below this stands,
    progress: float = 0.5  # unless the second search keeps this share of its gain.
    novelty_penalty: float = 1e3  # This and the next lie far above any cost, so they rank first.
    constraint_penalty: float = 1e5
    constraint_points: int = 10  # along a chunk
    feasible: float = 1.2  # A chunk may cover this many times its steps, by `reach`,
    infeasible_penalty: float = 2.0  # and each further step costs this much.
    calm: float = 0.5  # The noise of a chunk may be this share of a typical chunk's movement,
    aversion: float = 4.0  # and each whole share beyond it counts as so many chunks lost.
    agreement: float = 0.03  # the share of the data's variance within which examples count as the same
    mismatch: float = 20.0  # the steps that a place falls short by, for each that it had to be moved to fit its task,
    shortfall: float = 10.0  # and the most by which one may fall short of the best
    homing: float = 0.0  # the weight of the steps to the best place, beside a plan's return
    futures: int = 12  # that a risk-aware agent samples for each candidate
    explorer_memory: int = 2048  # decisions of its own
    explorer_discount: float = 0.7  # per chunk, since predictions in unknown territory soon mean little


class Safety(Options):
    far_outside: float | None = 10.0  # An agent holds at this OOD score, since nearer in it could only stay there,
    far_share: float = 0.2  # if the distance is also this share of the latents' variance.
    margin: float = 2.0  # logged ranges by which a reading may lie outside its own
    beyond: float = 0.5  # and by which it may before the agent is uncertain
    dimmest: float = 0.2  # of the least logged contrast
    noisiest: float = 0.15  # A picture whose neighbouring pixels correlate less is noise.
    lead: float = 1.25  # of the largest logged distance from a target to its sensor
    freeze: tuple[int, int] = (10, 25)  # steps. Between these, it takes twice the longest logged repeat of a reading
    exactly: float = 0.03  # of the goal's squared radius, within which it is reached at once
    settling: int = 3  # decisions within that radius and with no progress, after which it is reached too
    patience: int = 5  # decisions with no progress, after which an agent is stuck
    progress: tuple[float, float] = (0.3, 10.0)  # What remains has to fall by this share or by so many steps,
    closing: float = 0.2  # and within the goal's radius, the squared distance by this share.


class Updating(Options):
    regions: int = 48
    recent: int = 100  # transitions of each contributor that speak for a region
    vote: int = 4  # transitions that a contributor needs there to have a say
    persistent: float = 0.25  # the share of divergent transitions that a region must surely exceed
    suspect: float = 0.5  # the share of a contributor's transitions that diverge where nobody bears them out
    fewest: int = 20  # transitions that can support a verdict on a contributor or a candidate
    held_out_of: int = 5  # One in so many stretches of an episode is held out,
    stretch: int = 64  # each of so many chunks.
    batch: int = 128
    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    gain: float = 0.9  # the most that a candidate's error may be, over the present model's, on all reported transitions
    harm: float = 1.5  # and the most on any one contributor's, or on old data that still holds
    negligible: float = 0.01  # of the error of "nothing changes", below which an old error counts as that much
    learned: float = 0.25  # of the error of "nothing changes", where old data is superseded
    goals: int = 48  # that the candidate and the present model try in imagination
    lost_goals: float = 0.15
    practice_batch: int = 512  # of `practise`, in imagined environments and in training


SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENCODERS = {"image": "keypoints", "sensors": "mlp", "audio": "log_mel", "text": "sentence"}
HEADS = (
    *("memory", "reach", "prior", "noise", "trm", "task", "image_decoder", "decoder"),
    *("routes", "anchors", "uncertainty", "surprise", "logbook", "endings", "value"),
)


class Recipe(Options):
    """`encoders` are by a modality's name or else its kind. `heads` are fitted in order, and None leaves one out."""

    model: Architecture = Architecture()
    encoders: Mapping[str, Settings] = field(default_factory=lambda: {k: {"name": x} for k, x in ENCODERS.items()})
    optimiser: Optimiser = Optimiser()
    training: Training = Training()
    heads: Mapping[str, Settings | None] = field(default_factory=lambda: {name: {} for name in HEADS})
    fitting: FitSize = FitSize()
    planning: Search = Search()
    safety: Safety = Safety()
    updating: Updating = Updating()

    @classmethod
    def around(cls, config: ModelConfig) -> "Recipe":
        """Make the default recipe for networks that come without one."""
        shape = Architecture(
            config.action_block, config.latent, config.latent, False, config.projector, config.predictor
        )
        return cls(shape, config.encoders).with_heads_to_scale()

    def with_heads_to_scale(self) -> "Recipe":
        """Give a wide predictor larger heads."""
        wide = {"reach": {"hidden": 512, "depth": 2, "learning_rate": 1e-3}, "prior": {"width": 512, "depth": 3}}
        return changed(self, {"heads": wide}) if self.model.predictor.width >= 256 else self

    def with_settings(self, settings: Iterable[str], sections: Collection[str] = ()) -> "Recipe":
        """Apply assignments such as "heads.reach.expectile=0.8", in any section or only in `sections`."""
        recipe = self
        for setting in [settings] if isinstance(settings, str) else settings:
            path, is_assignment, text = setting.partition("=")
            names, value = path.strip().split("."), cast(Any, text)
            require(is_assignment, f"A setting is spelt SECTION.NAME=VALUE, not '{setting}'.")
            require(not sections or names[0] in sections, f"'{path}' cannot change here. Choose from {list(sections)}.")
            with suppress(json.JSONDecodeError):
                value = json.loads(text)
            for name in reversed(names):
                value = {name: value}
            recipe = changed(recipe, value)
        return recipe


def changed[T](settings: T, changes: Any, path: str = "") -> T:
    """Copy a tree of dataclasses and mappings with `changes`, which are nested alike and come as JSON has them."""
    if not isinstance(changes, Mapping):
        return cast(T, tuple(changed(None, x) for x in changes) if isinstance(changes, list) else changes)
    known: Any = vars(settings) if is_dataclass(settings) else settings if isinstance(settings, Mapping) else {}
    new = {name: changed(known.get(name), value, f"{path}.{name}") for name, value in changes.items()}
    if not is_dataclass(settings):
        return cast(T, {**known, **new})
    types = {each.name: each.type for each in fields(settings)}
    for name, value in new.items():
        require(name in known, f"There is no setting '{f'{path}.{name}'[1:]}'. Choose from {list(known)}.")
        require(_is_a(value, types[name]), f"'{f'{path}.{name}'[1:]}' cannot be {changes[name]!r}.")
    return cast(T, replace(cast(Any, settings), **new))


def _is_a(value: Any, annotation: Any) -> bool:
    if isinstance(annotation, UnionType):
        return any(_is_a(value, each) for each in annotation.__args__)
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if kind is tuple and isinstance(value, tuple):
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(parts) == len(value) and all(map(_is_a, value, parts, strict=True))
    if kind is Mapping and isinstance(value, Mapping):
        return all(_is_a(each, parts[1]) for each in value.values())
    return not isinstance(kind, type) or kind is Any or isinstance(value, int | float if kind is float else kind)


class Registry[T](dict[str, T]):
    """The encoders or the heads by name. A class joins when its module is imported."""

    def __init__(self, noun: str) -> None:
        self._noun = noun

    def add(self, name: str, kind: T) -> None:
        is_free = not getattr(self.get(name), "__module__", "").startswith("plannable.")
        require(
            name.isidentifier() and is_free, f"A new {self._noun} needs a name of its own, in one word, not '{name}'."
        )
        self[name] = kind

    def __missing__(self, name: str) -> T:
        raise PlannableError(
            f"There is no {self._noun} '{name}'. Choose from {list(self)}, or first import the module that defines it."
        )
