"""The options of `train` and `fit`, from which their commands are derived, and the presets that those change."""

from dataclasses import dataclass
from typing import Any, Literal

from plannable.model.recipe import MAX_CHUNKS, MAX_HISTORY, SENTENCE_ENCODER, PredictorConfig, Recipe, Settings, changed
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
    settings: tuple[str, ...] = ()
    """Changes to the recipe, such as heads.reach.expectile=0.8."""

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
    """Frames that the predictor and the heads see. By default 2 if that predicts clearly better than 1."""
    batch: int | None = None
    """Windows per step, over all devices."""
    learning_rate: float | None = None
    rollout: int | None = None
    """Chunks of the open-loop rollout loss while the encoder trains. Refining the predictor always uses one."""
    shift: int | None = None
    """Largest random shift of a training frame, in pixels. For `small` it is 2."""
    sigreg: float | None = None
    """Weight of SIGReg, which keeps latents from collapsing.

    `small` needs it only with --inverse 0 or --reconstruct 0.
    """
    reconstruct: float | None = None
    """Weight of redrawing what moves, and of reading sensors back, which keeps details that prediction would drop."""
    inverse: float | None = None
    """Weight of guessing the actions between two latents, which keeps what the actions move."""
    straighten: float = 0.0
    """Weight of the temporal straightening loss."""
    stop_gradient: bool = False
    """Stop the gradient at the prediction's target."""
    sentence_encoder: str = SENTENCE_ENCODER
    """For text and for new wordings of tasks: the hub name or the folder of a frozen encoder."""
    settings: tuple[str, ...] = ()
    """Changes to the recipe, such as heads.reach.expectile=0.8."""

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

    def recipe(self, has_gpu: bool = False) -> Recipe:
        """Change the preset by these options."""

        def given(*names: str) -> dict[str, Any]:
            return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

        training = given("steps", "batch", "learning_rate", "rollout", "shift", "held_out", "stop_gradient")
        training["weights"] = given("sigreg", "reconstruct", "inverse", "straighten")
        training |= {"cpu_batch": None} if self.batch else {}
        training |= {"history_pays": None} if self.history else {}
        encoders: dict[str, Settings] = {"image": {"size": self.image_size}} if self.image_size else {}
        encoders |= {"text": {"weights": self.sentence_encoder}} if self.sentence_encoder != SENTENCE_ENCODER else {}
        recipe = changed(Recipe(), PRESETS[self.preset])
        recipe = changed(recipe, {"model": given("action_block", "latent"), "training": training, "encoders": encoders})
        recipe = changed(recipe, {"heads": {"endings": {"encoder": self.sentence_encoder}}})
        if width := self.width:
            predictor = {"width": width, "hidden": 2 * width, "depth": 3}
            recipe = changed(recipe, {"model": {"predictor": predictor, "projector": 2 * width}})
        if has_gpu and recipe.encoders["image"]["name"] == "keypoints":
            recipe = changed(recipe, {"encoders": {"image": {"cells": GPU_CELLS}}})
        recipe = changed(recipe, {"model": {"predictor": given("history")}})
        return recipe.with_heads_to_scale().with_settings(self.settings)


LEWM_PREDICTOR = PredictorConfig(
    history=3, width=192, depth=6, hidden=2048, heads=16, head_width=64, dropout=0.1, action_hidden=768, projector=2048
)
PLDM_WEIGHTS = {"variance": 4.0, "covariance": 1.0, "time_variance": 0.25, "time_covariance": 0.01, "smoothness": 0.25}

GPU_CELLS = 1024
CONTROL_WEIGHTS = {
    "prediction": 1.0,
    "bottleneck": 0.1,
    "inverse": 0.5,
    "reconstruct": 8.0,
    "attend": 2.0,
    "retain": 400.0,
}

PRESETS: dict[str, Settings] = {  # as changes to the default recipe
    "small": {
        "model": {"exact_sensors": True, "predictor": {"history": 2, "depth": 3, "waves": 32}},
        "optimiser": {"muon": 0.3},
        "fitting": {"per_training_step": 2.5},
        "training": {
            **{"objective": "control", "weights": {"sigreg": 0.0, **CONTROL_WEIGHTS}, "learning_rate": 4e-3},
            **{"cpu_batch": 32, "shift": 2, "longest_gap": 100, "history_pays": 0.7, "later_stages": (0.55, 0.7)},
            **{"refine": 1.0, "refine_batch": 256, "refine_chunks": 3, "refine_rate": 6e-3},
        },
    },
    "pldm": {
        "encoders": {"image": {"name": "conv"}},
        "training": {"objective": "pldm", "weights": {"inverse": 0.5, **PLDM_WEIGHTS}},
    },
    "dino": {"encoders": {"image": {"name": "dino"}}, "training": {"shift": 0}},
    "lewm": {
        "encoders": {"image": {"name": "vit"}},
        "model": {"widest_latent": 192, "projector": 2048, "predictor": vars(LEWM_PREDICTOR)},
        "training": {"steps": 50_000, "refine": 0.0, "directions": 1024, "learning_rate": 2e-4, "weight_decay": 1e-3}
        | {"shift": 0, "cpu_batch": 16},  # The paper's batch of 128 takes more memory than a laptop has.
    },
}
