"""Ground a goal in what a model remembers: find the places that achieve it, or fit the value of its reward."""

import math

import numpy as np
import torch
from jaxtyping import Float

from plannable.data.schema import Field
from plannable.data.store import STATE
from plannable.heads.logbook import Logbook
from plannable.heads.value import Labels, Value
from plannable.model.recipe import PLACES
from plannable.runtime.errors import PlannableError, require, required
from plannable.tasks.goals import MOST_EXAMPLES, Examples, Grounded, Labelled, LabelledReward, Reward, Sentence, Values
from plannable.tasks.likeness import Likeness, Places, with_values
from plannable.tasks.wording import Wording
from plannable.world.world_model import WorldModel


class Grounding:
    """It keeps what it has worked out of one model, so that further goals come quickly."""

    def __init__(self, model: WorldModel) -> None:
        self._model, self._likeness = model, Likeness(model)
        self._wording = Wording(model)

    @torch.no_grad()
    def __call__(self, task: Grounded) -> Float[np.ndarray, "*batch width"]:
        model = self._model
        batch: tuple[int, ...]
        match task:
            case Examples():
                latents = model.encode(task.shown(model.inputs)).latent
                require(latents.abs().max() < 1e4, "An example lies far outside the data. Check its units.")
                require(latents.shape[-2] <= MOST_EXAMPLES, f"There are more than {MOST_EXAMPLES:,} examples.")
                found, batch = (
                    list(map(self._likeness.places, latents.flatten(0, -2).split(latents.shape[-2]))),
                    latents.shape[:-2],
                )
            case Values():
                found, batch = self._with_values(*task.split(model.inputs))
            case Sentence():
                texts = np.asarray(task.text, str)
                found, batch = [self._wording.places(text) for text in texts.flat], texts.shape
            case _:
                return self._value(task).to_vector().cpu().numpy()
        padded = [x[torch.arange(PLACES, device=x.device) % len(x)] for x in found]
        return torch.stack(padded).reshape(*batch, -1).cpu().numpy()

    def logbook(self, of: Labelled | None) -> dict[str, np.ndarray]:
        """Give the columns that a reward function labels. By default they are the states, if any were logged."""
        logbook = self._model.heads[Logbook]
        if of != "observation" and (states := logbook.states()) is not None:
            return {STATE: states}
        require(of != "state", "The model's data logged no state. Write the goal in terms of an observation.")
        return {name: self._observed(name) for name in self._model.config.modalities}

    def _observed(self, name: str) -> np.ndarray:
        rows = self._model.heads[Logbook].observed(name)
        return required(rows, f"The model keeps no sample of '{name}'. Fit it on one dataset that has every modality.")

    def _value(self, task: Grounded) -> Value:
        model = self._model
        if isinstance(task, Reward) and task.function:
            task = LabelledReward(task.labels(self.logbook(task.takes()), model.inputs))
        if not isinstance(task, LabelledReward):
            require(
                Value in model.heads,
                "The data had no rewards that vary. Fit the model on data that has, or give Reward a function.",
            )
            return model.heads[Value]
        moments, rewards = model.heads[Logbook].moments, np.asarray(task.rewards, np.float64)
        require(
            rewards.ndim == 1 and 0 < len(rewards) <= moments.batch[0],
            f"The rewards must be one number for each moment of the logbook, which has {moments.batch[0]:,}.",
        )
        require(
            np.ptp(rewards) > 0,
            f"The reward is {rewards[0]:.3g} at each of {len(rewards):,} remembered moments, so it asks for nothing. "
            "Widen it, or log data that earns it.",
        )
        scaled = torch.tensor((rewards - rewards.mean()) / np.ptp(rewards), dtype=torch.float32, device=model.device)
        labels = Labels(moments[: len(scaled)], scaled, torch.zeros_like(scaled, dtype=torch.bool))
        return model.with_head(Value, labels).heads[Value]

    def _with_values(
        self, vectors: dict[str, np.ndarray], others: dict[str, object]
    ) -> tuple[list[Places], tuple[int, ...]]:
        model = self._model
        require(vectors, "Every value of the goal is NaN, so it asks for nothing.")
        logged = [self._observed(x) if x in model.config.sensors else self.logbook("state")[STATE] for x in vectors]
        for (name, wanted), rows in zip(vectors.items(), logged, strict=True):
            require(wanted.shape[-1] == rows.shape[1], f"'{name}' must have {rows.shape[1]} values.")
            field = model.schema.fields.get(name, Field())
            low, high = np.array([field.low, field.high]) if field.low else (rows.min(0), rows.max(0))
            margin = model.recipe.safety.beyond * (high - low) + 1e-6
            for *_, index in np.argwhere((wanted < low - margin) | (wanted > high + margin))[:1]:
                raise PlannableError(
                    f"Value {index} of '{name}' lay from {low[index]:.3g} to {high[index]:.3g} in the data, and the "
                    "goal's is far outside that. Check its units."
                )
        count, pictured = min(map(len, logged)), model.encode(others).latent if others else None
        shapes = [x.shape[:-1] for x in vectors.values()] + ([] if pictured is None else [pictured.shape[:-1]])
        require(len({x for x in shapes if x}) <= 1, f"The goal's values have different leading axes: {shapes}.")
        batch = max(map(tuple, shapes), key=len)
        readings = np.concatenate([rows[:count] for rows in logged], 1).astype(np.float64)
        wanted = np.concatenate([np.broadcast_to(x, (*batch, x.shape[-1])) for x in vectors.values()], -1)
        mean, deviation, latents = readings.mean(0), readings.std(0) + 1e-9, model.heads[Logbook].moments.latent[:count]
        scaled, asked = (latents.new_tensor((x - mean) / deviation) for x in (readings, wanted.reshape(-1, len(mean))))
        found = []
        for index, values in enumerate(asked):
            require((given := values.isfinite()).any(), "Every value of a goal is NaN, so it asks for nothing.")
            gaps = (scaled - values)[:, given]
            mismatch = gaps.square().mean(1)
            if pictured is not None:
                seen = pictured.expand(*batch, -1).reshape(math.prod(batch), -1)[index]
                mismatch = mismatch + (latents - seen).square().mean(1) / latents.var(0).mean()
            found.append(with_values(model, latents, gaps, mismatch))
        return found, batch
