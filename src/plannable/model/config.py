"""The shape of a world model, which follows from its recipe and its data and is saved with the weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from plannable.data.modalities import Kind, is_image

MAX_CHUNKS = 16  # The model refuses every prediction further ahead, and no planner uses one.
MAX_HISTORY = 8


@dataclass(frozen=True)
class PredictorConfig:
    history: int = 1  # frames that a prediction attends to
    width: int = 128
    depth: int = 2
    hidden: int = 256  # of each block's MLP
    heads: int = 0  # 0 leaves attention out, which a history of 1 has no use for
    head_width: int = 32
    dropout: float = 0.0
    action_hidden: int = 128
    projector: int = 0  # the hidden width of LeWM's output projector; 0 predicts the latent's change instead
    null_action: bool = False  # whether it has a learned token for "the actions are unknown"


@dataclass(frozen=True)
class ModelConfig:
    modalities: Mapping[str, tuple[int, ...]]  # what the encoder takes: (size, size, 3), or the width of a row
    action_width: int  # of one raw action
    action_block: int = 5  # raw actions per chunk
    latent: int = 32
    encoders: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # each modality's "name" and settings
    projector: int = 256  # hidden width
    predictor: PredictorConfig = PredictorConfig()
    audio: tuple[str, ...] = ()  # the modalities that are sound
    text: tuple[str, ...] = ()  # and those that are text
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
            "predictor": PredictorConfig(**content["predictor"]),
        }
        return cls(**{**content, **nested})
