"""Each file holds one part that is fitted to frozen latents, with its settings and loss. Importing it registers it."""

from plannable.heads import anchors, decoder, image_decoder, prior, routes, surprise, uncertainty

__all__ = ["anchors", "decoder", "image_decoder", "prior", "routes", "surprise", "uncertainty"]  # and what they import
