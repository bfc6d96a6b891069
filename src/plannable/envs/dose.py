"""Dose: a cell culture under a drug. The response saturates, toxicity builds up, and noise grows with the dose.

The logged episodes stay at low to target doses, so they never show the toxicity that dominates above those.
"""

import numpy as np
from jaxtyping import Bool, Float

from plannable.data.episode import ActionSpace
from plannable.envs.simulator import Actions, Behaviour, Simulator, SimulatorEnv, States

LOW_DOSE, TARGET_DOSE, HIGH_DOSE = 0.1, 0.4, 0.9
HIGHEST_LOGGED = 0.5
HALF_EFFECT = 0.2  # the concentration at which the response is half its maximum
SENSORS = ("cells (million/mL)", "drug (µM)", "stress marker (ng/mL)", "product (mg/L)")
SENSOR_NOISE = np.array([0.01, 0.02, 0.2, 0.3], np.float32)


class Dose(Simulator):
    action_space = ActionSpace((0.0,), (1.0,))
    state_names = ("cells", "drug", "damage")
    modality = "sensors"

    def sample_states(self, count: int, rng: np.random.Generator) -> States:
        return rng.uniform((0.5, 0.0, 0.0), (2.5, 0.3, 0.2), (count, 3)).astype(np.float32)

    def step(self, states: States, actions: Actions, rng: np.random.Generator) -> States:
        (cells, drug, damage), dose = states.T, np.clip(actions[:, 0], 0, 1)
        drug = drug + 0.4 * (dose - drug)
        damage = damage + 0.1 * (2 * drug**2 - damage)
        growth = 0.12 * (1 - cells / (1 + 3 * _effect(drug))) - 0.12 * damage**3
        cells = cells * np.exp(growth + (0.004 + 0.06 * dose) * rng.normal(size=len(states)))
        return np.stack([cells, drug, damage], 1).astype(np.float32)

    def observe(self, states: States, size: int, rng: np.random.Generator) -> Float[np.ndarray, "n 4"]:
        cells, drug, damage = states.T
        readings = np.stack([cells, 10 * drug, 100 * damage, 30 * cells * _effect(drug)], 1)
        return (readings + SENSOR_NOISE * rng.normal(size=readings.shape)).astype(np.float32)

    def reached(self, states: States, goals: States) -> Bool[np.ndarray, "n"]:
        return np.abs(states[:, 0] - goals[:, 0]) < 0.05 * goals[:, 0]

    def distance(self, states: States, goals: States) -> np.ndarray:
        return np.abs(states[:, 0] - goals[:, 0])

    def behaviour(self, count: int, rng: np.random.Generator) -> Behaviour:
        """Hold a dose, and change it about every 12 steps."""
        doses = rng.uniform(0, HIGHEST_LOGGED, (count, 1))

        def act(states: States) -> Actions:
            change = rng.random(count) < 1 / 12
            doses[change] = rng.uniform(0, HIGHEST_LOGGED, (change.sum(), 1))
            return doses.astype(np.float32)

        return act


def _effect(drug: np.ndarray) -> np.ndarray:
    return drug**2 / (drug**2 + HALF_EFFECT**2)


class DoseEnv(SimulatorEnv):
    def __init__(self) -> None:
        super().__init__(Dose(), 0, None)
