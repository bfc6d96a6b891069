"""A new model, shaped by its data and a recipe."""

import math
from dataclasses import replace

import numpy as np
import torch

from plannable.data.corpus import Corpus
from plannable.data.modalities import is_image
from plannable.model.actions import ActionCodec
from plannable.model.branches import DinoBranch
from plannable.model.config import ModelConfig
from plannable.model.language import embed_sentences
from plannable.model.pretrained import load_dino
from plannable.model.world_model import WorldModel
from plannable.runtime.errors import require
from plannable.training.config import Recipe, TrainConfig


def build_model(corpus: Corpus, config: TrainConfig, recipe: Recipe) -> WorldModel:
    def shape(row: tuple[int, ...]) -> tuple[int, ...]:
        if not is_image(row):
            return row
        enlarge = config.image_size or recipe.encoder != "conv"
        size = recipe.image_size if enlarge else max(16, min(recipe.image_size, max(row[:2])))
        patch = 4 if recipe.encoder == "conv" else recipe.vit.patch
        require(size % patch == 0 or patch == 4, f"--image-size must be a multiple of {patch} for this preset.")
        return (size - size % patch, size - size % patch, 3)

    torch.manual_seed(config.seed)
    modalities = {name: shape(column.row_shape) for name, column in corpus.observations.items()}
    audio, text = corpus.of_kind("audio"), corpus.of_kind("text")
    inputs = sum(map(math.prod, modalities.values()))
    architecture = ModelConfig(
        modalities,
        corpus.action_space.width,
        config.action_block,
        config.latent or min(recipe.latent, max(4, inputs)),  # no wider than its input
        recipe.encoder,
        channels=recipe.channels,
        edges=recipe.edges,
        projector=recipe.projector,
        vit=recipe.vit,
        predictor=replace(recipe.predictor, null_action=not corpus.is_active.all()),
        audio=audio,
        text=text,
        fills=len(modalities) > 1,
        offsets={
            name: corpus.schema.fields[name].low or ()
            for name in corpus.of_kind("sensors")
            if corpus.observations[name].dtype == np.float64
        },
    )
    if text:
        width = embed_sentences(config.sentence_encoder, [""]).shape[1]
        architecture = replace(architecture, sentence_encoder=config.sentence_encoder, sentence_width=width)
    model = WorldModel(architecture, ActionCodec.from_corpus(corpus, config.action_block))
    model.schema = corpus.schema
    for branch in model.encoder.branches:
        if isinstance(branch, DinoBranch):
            load_dino(branch.vit)
    return model
