"""Each file holds one encoder, with its settings, its preprocessing and its own loss. Importing it registers it."""

from plannable.model.encoders import audio, conv, dino, keypoints, sensors, text, vit

__all__ = ["audio", "conv", "dino", "keypoints", "sensors", "text", "vit"]
