"""Check data against a model that exists already, and find the episodes that it never saw."""

from dataclasses import replace

from plannable.data.corpus import Corpus, Data
from plannable.data.store import OBSERVED
from plannable.model.world_model import WorldModel
from plannable.runtime.errors import require

HELD_OUT = 0.1


def matched(model: WorldModel, data: Data) -> Corpus:
    """The data, once it is known to hold what the model observes and the actions that it takes."""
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


def split_unseen(model: WorldModel, corpus: Corpus) -> tuple[Corpus, Corpus]:
    """Episodes to fit on, and to hold out: only ones that the weights never saw, and no more of them than usual."""
    seen, unseen = corpus.acted().seen_in(model.record)
    span = model.action_block * model.config.predictor.history
    if not len(seen):
        return corpus.split(HELD_OUT, span)
    require(
        (unseen.lengths > span).any(),
        "The model was trained on every one of these episodes, and this needs others. "
        "Add the episodes that training held out, or new ones.",
    )
    held = unseen.where(unseen.lengths > span).at_most(int(HELD_OUT * corpus.lengths.sum()))
    rest = corpus.partition(held.keys)[1]
    shortened = seen.partition(held.keys)[0]  # a single long episode, whose end was held out
    return rest.plus(shortened), held
