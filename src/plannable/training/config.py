"""Settings for `train` and `fit`. The command line is derived from these."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from plannable.model.config import MAX_CHUNKS, MAX_HISTORY, SENTENCE_ENCODER, EncoderKind, PredictorConfig, ViTConfig
from plannable.runtime.errors import require, require_positive


@dataclass(frozen=True)
class FitConfig:
    steps: int | None = None
    """Steps for the reach cost; the other parts get a share. By default 3,000 to 40,000, by the data's size."""
    minutes: float | None = None
    """A time limit, which shortens whatever would overrun it."""
    frames: int = 2_500_000
    """At most this many frames are encoded and fitted on."""
    seed: int = 0

    def check(self) -> None:
        require_positive(steps=self.steps, minutes=self.minutes, frames=self.frames)
        require(self.seed >= 0, f"--seed must not be negative, but is {self.seed}.")


@dataclass(frozen=True)
class TrainConfig:
    """Whatever is left unset comes from the preset."""

    preset: Literal["small", "lewm", "pldm", "dino"] = "small"
    """The architecture and the objective."""
    steps: int | None = None
    """Training steps. A run of a given number of steps is reproducible."""
    minutes: float | None = None
    """A time budget for the whole job, fitting included."""
    seed: int = 0
    action_block: int = 5
    """Raw actions per chunk, which is one step of the predictor."""
    held_out: float = 0.1
    """The share of episodes that is never trained on."""
    image_size: int | None = None
    """Pixels a side that the encoder sees."""
    latent: int | None = None
    """Latent dimensions."""
    width: int | None = None
    """Of the predictor, 128 for `small`. The convolutional encoder and the fitted heads grow with it."""
    history: int | None = None
    """Frames that the predictor attends to. Use 2 or more where one frame does not show velocities."""
    batch: int | None = None
    """Windows per step, over all devices."""
    learning_rate: float | None = None
    rollout: int | None = None
    """Chunks of the open-loop rollout loss while the encoder trains. Refining the predictor always uses one."""
    shift: int | None = None
    """Largest random shift of a training frame, in pixels. By default on for small datasets."""
    sigreg: float | None = None
    """Weight of SIGReg, which keeps latents from collapsing."""
    reconstruct: float | None = None
    """Weight of redrawing a frame from its latent, which keeps details that prediction alone would drop."""
    inverse: float | None = None
    """Weight of guessing the actions between two latents, which keeps what the actions move."""
    straighten: float = 0.0
    """Weight of the temporal straightening loss."""
    stop_gradient: bool = False
    """Stop the gradient at the prediction's target."""
    sentence_encoder: str = SENTENCE_ENCODER
    """For text: the hub name or the folder of a frozen encoder."""

    def check(self) -> None:
        names = ("steps", "minutes", "action_block", "latent", "width", "history", "batch", "learning_rate")
        require_positive(**{"--" + name.replace("_", "-"): getattr(self, name) for name in names})
        for name in ("seed", "rollout", "shift", "sigreg", "reconstruct", "inverse", "straighten"):
            require((getattr(self, name) or 0) >= 0, f"--{name} must not be negative.")
        require(self.preset in PRESETS, f"There is no preset '{self.preset}'. Choose from {list(PRESETS)}.")
        require(not (self.steps and self.minutes), "Give --steps or --minutes, not both.")
        require(0 < self.held_out < 1, f"--held-out must lie between 0 and 1, but is {self.held_out}.")
        require(self.image_size is None or 16 <= self.image_size <= 448, "--image-size must be 16 to 448.")
        require((self.history or 1) <= MAX_HISTORY, f"--history must be at most {MAX_HISTORY}.")
        require((self.rollout or 0) <= MAX_CHUNKS, f"--rollout must be at most {MAX_CHUNKS}.")
        require((self.batch or 2) >= 2 and (self.latent or 2) >= 2, "--batch and --latent must be at least 2.")

    def recipe(self, needed_history: int = 1) -> "Recipe":
        """The preset, with what this configuration sets, and the history that the data asks for."""
        names = {field.name for field in fields(Recipe)}
        given: dict[str, Any] = {k: v for k, v in vars(self).items() if k in names and v is not None}
        recipe = replace(PRESETS[self.preset], **given)
        if width := self.width:
            predictor = replace(recipe.predictor, width=width, hidden=2 * width, depth=2 if width < 256 else 3)
            recipe = replace(recipe, predictor=predictor, projector=2 * width, channels=max(32, width // 8))
        history = self.history or max(needed_history, recipe.predictor.history)
        heads = recipe.predictor.heads or (4 if history > 1 else 0)
        return replace(recipe, predictor=replace(recipe.predictor, history=history, heads=heads))


@dataclass(frozen=True)
class Recipe:
    objective: Literal["lewm", "pldm"] = "lewm"
    encoder: EncoderKind = "conv"
    image_size: int = 64
    latent: int = 32
    channels: int = 32
    edges: float = 0.35
    projector: int = 256
    vit: ViTConfig = ViTConfig()
    predictor: PredictorConfig = PredictorConfig()
    steps: int = 3000
    batch: int = 128
    frames: int = 4  # per window, unless the history or the rollout needs more
    rollout: int = 0
    refine: float = 0.7  # steps of rollout training on frozen latents, per step of joint training
    sigreg: float = 0.09
    reconstruct: float = 0.0
    inverse: float = 0.0
    directions: int = 64  # of SIGReg
    learning_rate: float = 2e-3
    weight_decay: float = 0.01
    shift: int | None = None


LEWM_PREDICTOR = PredictorConfig(
    history=3, width=192, depth=6, hidden=2048, heads=16, head_width=64, dropout=0.1, action_hidden=768, projector=2048
)

PRESETS = {
    "small": Recipe(reconstruct=4.0, inverse=0.5),
    "pldm": Recipe(objective="pldm", inverse=0.5),
    "dino": Recipe(encoder="dino", image_size=112, vit=ViTConfig(384, 12, 6, 1536, 14, 1e-6), shift=0),
    "lewm": Recipe(
        encoder="vit",
        image_size=224,
        latent=192,
        projector=2048,
        predictor=LEWM_PREDICTOR,
        steps=50_000,
        refine=0.0,
        directions=1024,
        learning_rate=2e-4,
        weight_decay=1e-3,
        shift=0,
    ),
}
