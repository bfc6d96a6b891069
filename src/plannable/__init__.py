"""World models that you can plan with.

Names are imported on first use, so that `import plannable` and `plannable --help` need no torch.
"""

import importlib
from typing import Any

import gymnasium

_EXPORTS = {
    "audit.case": ("Finding",),
    "audit.gauge": ("Twist",),
    "audit.repair": ("repair",),
    "audit.running": ("Audit", "run_audit"),
    "data.choice": ("ColumnChoice",),
    "data.episode": ("ActionSpace", "Episode"),
    "data.exporting": ("export_dataset",),
    "data.importing": ("import_dataset",),
    "data.schema": ("Declared", "Schema"),
    "data.store": ("Dataset", "open_dataset"),
    "data.transitions": ("Trail", "Transitions"),
    "data.writing": ("write_dataset",),
    "envs.collection": ("collect",),
    "evaluation.evaluate": ("evaluate",),
    "evaluation.offline": ("Comparison", "evaluate_offline"),
    "fleet.fleet": ("Fleet",),
    "fleet.imagination": ("ImaginedEnv", "practise"),
    "fleet.ledger": ("Ledger",),
    "heads.base": ("Head", "Heads", "Trained"),
    "model.dynamics": ("State",),
    "model.encoders.base": ("Encoder",),
    "model.recipe": ("Options", "Recipe"),
    "model.trainer": ("Objective",),
    "planning.gradients": ("GaussNewton", "GradientDescent"),
    "planning.mcts": ("MCTS",),
    "planning.problem": ("Plan", "Problem"),
    "planning.sampling": ("CEM", "ICEM", "MPPI"),
    "planning.strategies": ("Strategy",),
    "policy.agent": ("Agent", "Explorer"),
    "policy.robot": ("RobotAgent",),
    "policy.stepping": ("ServedAgent",),
    "report.audit": ("write_audit",),
    "runtime.errors": ("DistortedHandOff", "PlannableError"),
    "service.client": ("Client",),
    "service.server": ("serve",),
    "tasks.base": ("Task",),
    "tasks.goals": ("Examples", "Reward", "Sentence", "Values"),
    "training.config": ("FitConfig", "TrainConfig"),
    "training.fit": ("fit",),
    "training.train": ("train",),
    "world.checkpoint": ("load", "save_as"),
    "world.lewm": ("import_lewm",),
    "world.rollouts": ("Rollout", "Tree"),
    "world.what_if": ("what_if",),
    "world.world_model": ("WorldModel",),
    "world.wrapping": ("wrap",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES.keys() - {"serve"})  # which needs an extra

gymnasium.register("plannable/TwoRoom-v0", "plannable.envs.tworoom:TwoRoomEnv")
gymnasium.register("plannable/Maze-v0", "plannable.envs.maze:MazeEnv")
gymnasium.register("plannable/PushT-v0", "plannable.envs.pusht.env:PushTEnv")
gymnasium.register("plannable/Dose-v0", "plannable.envs.dose:DoseEnv")
gymnasium.register("plannable/Cube-v0", "plannable.envs.cube:CubeEnv")
gymnasium.register("plannable/Cliff-v0", "plannable.envs.cliff:CliffEnv")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'plannable' has no attribute '{name}'")
    return getattr(importlib.import_module(f"plannable.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
