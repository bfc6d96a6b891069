"""A MuJoCo scene as a simulator. It needs the `cube` extra, and MUJOCO_GL=egl on a machine with no display."""

import importlib
import weakref
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, UInt8

from plannable.envs.simulator import Actions, Simulator, States
from plannable.runtime.errors import PlannableError


def imported(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise PlannableError(
            f'This environment needs MuJoCo and OGBench ({error}). Run `pip install "plannable[cube]"`, and then '
            "`pip install --no-deps ogbench dm_control`."
        ) from None


def _close(renderers: dict[int, Any], drawer: ThreadPoolExecutor) -> None:
    with suppress(RuntimeError):  # which says that the interpreter is ending
        for renderer in renderers.values():
            drawer.submit(renderer.close)


class Scene(Simulator):
    """A state is the positions and then the velocities. One copy of the physics takes each row of a batch in turn.

    Frames have no shadows, reflections or multisampling, so that a CPU draws one in a few milliseconds.
    """

    camera: ClassVar[str | int] = 0
    oversampling: ClassVar[int] = 1

    def __init__(self, model: Any, data: Any) -> None:
        self.mujoco, self.model, self.data = imported("mujoco"), model, data
        self.shown = self.mujoco.MjvOption()
        quality = model.vis.quality
        quality.shadowsize, quality.offsamples, quality.numslices, quality.numstacks = 0, 0, 10, 4
        self._renderers: dict[int, Any] = {}
        self._drawer = ThreadPoolExecutor(1)  # An OpenGL context belongs to one thread.
        weakref.finalize(self, _close, self._renderers, self._drawer).atexit = False

    @abstractmethod
    def advance(self, row: int, action: Float[np.ndarray, "action"]) -> None:
        """Step the physics, which holds the state of that row of the batch."""

    def state(self) -> Float[np.ndarray, "state"]:
        return np.concatenate([self.data.qpos, self.data.qvel], dtype=np.float32)

    def step(self, states: States, actions: Actions, rng: np.random.Generator) -> States:
        after = np.empty_like(states)
        for row, (state, action) in enumerate(zip(states, actions, strict=True)):
            self._set(self.data, state)
            self.advance(row, action.astype(np.float64).clip(self.action_space.low, self.action_space.high))
            after[row] = self.state()
        return after

    def observe(self, states: States, size: int, rng: np.random.Generator) -> UInt8[np.ndarray, "n size size 3"]:
        return self._drawer.submit(self._draw, states, size).result()

    def _set(self, data: Any, state: Float[np.ndarray, "state"]) -> None:
        data.qpos, data.qvel = np.split(state, [self.model.nq])
        self.mujoco.mj_fwdPosition(self.model, data)

    def _draw(self, states: States, size: int) -> UInt8[np.ndarray, "n size size 3"]:
        over, data = self.oversampling, self.mujoco.MjData(self.model)
        if size not in self._renderers:
            try:
                self._renderers[size] = self.mujoco.Renderer(self.model, over * size, over * size)
            except Exception as error:  # Each backend fails in its own way.
                raise PlannableError(f"MuJoCo cannot render ({error}). With no display, set MUJOCO_GL=egl.") from None
        renderer, frames = self._renderers[size], np.empty((len(states), size, size, 3), np.uint8)
        for frame, state in zip(frames, states, strict=True):
            self._set(data, state)
            renderer.update_scene(data, self.camera, self.shown)
            renderer.scene.flags[self.mujoco.mjtRndFlag.mjRND_SHADOW] = False
            renderer.scene.flags[self.mujoco.mjtRndFlag.mjRND_REFLECTION] = False
            drawn = renderer.render().astype(np.uint16)
            frame[:] = sum(drawn[y::over, x::over] for y, x in np.ndindex(over, over)) // over**2
        return frames
