"""Check that some data is of the kind that a model observes and takes."""

from dataclasses import replace

from plannable.data.corpus import Corpus, Data
from plannable.data.store import OBSERVED
from plannable.runtime.errors import require
from plannable.world.world_model import WorldModel


def matched(model: WorldModel, data: Data) -> Corpus:
    """Open the data, once it is known to hold what the model observes and the actions that it takes."""
    corpus, config = Corpus.open(data, model.schema), model.config
    found = {name: column.row_shape for name, column in corpus.observations.items()}
    for name, shape in config.modalities.items():
        fits = corpus.kinds.get(name) == config.kind(name) and (name not in config.sensors or found[name] == shape)
        require(
            fits or (config.fills and name not in found),
            f"The model observes '{name}' {shape}, but the data holds {found}.",
        )
    require(
        corpus.has([OBSERVED + name for name in config.modalities], corpus.starts).any(1).all(),
        f"Some episodes have none of {list(config.modalities)}, which the model observes.",
    )
    require(corpus.is_active.any(), "The data has no actions. Add episodes that have them.")
    corpus = replace(corpus, observations={n: c for n, c in corpus.observations.items() if n in config.modalities})
    require(
        corpus.action_space.width == model.config.action_width,
        f"The model takes actions of width {model.config.action_width} in chunks of {model.action_block}, "
        f"but the data's have width {corpus.action_space.width}.",
    )
    return corpus
