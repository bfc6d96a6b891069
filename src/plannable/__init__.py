"""World models that you can plan with.

Names are imported on first use, so that `import plannable` and `plannable --help` need no torch.
"""

import importlib
from typing import Any

import gymnasium

_EXPORTS = {
    "audit.finding": ("Finding",),
    "audit.repair": ("repair",),
    "audit.running": ("Audit", "run_audit"),
    "audit.twists": ("Twist",),
    "model.custom": ("wrap",),
    "model.what_if": ("what_if",),
    "report.audit": ("write_audit",),
    "loop.agents": ("RobotAgent", "ServedAgent"),
    "loop.fleet": ("Fleet",),
    "loop.imagination": ("ImaginedEnv", "practise"),
    "loop.ledger": ("Ledger",),
    "data.transitions": ("Trail", "Transitions"),
    "service.client": ("Client",),
    "service.server": ("serve",),
    "data.episode": ("ActionSpace", "Episode"),
    "data.importing": ("import_dataset",),
    "data.choice": ("ColumnChoice",),
    "data.exporting": ("export_dataset",),
    "data.store": ("Dataset", "open_dataset"),
    "data.writing": ("write_dataset",),
    "envs.collection": ("collect",),
    "evaluation.evaluate": ("evaluate",),
    "model.checkpoint": ("load", "save_as"),
    "model.lewm": ("import_lewm",),
    "model.rollouts": ("Rollout",),
    "model.state": ("State",),
    "model.tree": ("Tree",),
    "model.world_model": ("WorldModel",),
    "planning.agent": ("Agent",),
    "planning.exploring": ("Explorer",),
    "planning.mcts": ("MCTS",),
    "planning.planners": ("Strategy",),
    "planning.problem": ("Plan", "Problem"),
    "planning.sampling": ("CEM", "ICEM", "MPPI"),
    "planning.gradients": ("GaussNewton", "GradientDescent"),
    "runtime.errors": ("DistortedHandOff", "PlannableError"),
    "training.config": ("FitConfig", "TrainConfig"),
    "training.fit": ("fit",),
    "training.train": ("train",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES.keys() - {"serve"})  # which needs an extra

gymnasium.register("plannable/TwoRoom-v0", "plannable.envs.tworoom:TwoRoomEnv")
gymnasium.register("plannable/Maze-v0", "plannable.envs.maze:MazeEnv")
gymnasium.register("plannable/PushT-v0", "plannable.envs.pusht.env:PushTEnv")
gymnasium.register("plannable/Dose-v0", "plannable.envs.dose:DoseEnv")
gymnasium.register("plannable/Cliff-v0", "plannable.envs.cliff:CliffEnv")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'plannable' has no attribute '{name}'")
    return getattr(importlib.import_module(f"plannable.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
