"""Write the toy system with each format's own library: `python write.py lerobot` or `python write.py swm`.

These libraries do not install beside the tests, so their output is committed. `lerobot` was run with
lerobot 0.3.3 (v2.1) and 0.4.4 (v3.0), and `swm` with stable-worldmodel 0.1.1.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from toy import EPISODES, SIZE, TASKS

HERE = Path(__file__).parent


def lerobot():
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    root, old = HERE / f"lerobot-{CODEBASE_VERSION}", CODEBASE_VERSION == "v2.1"
    camera = {"shape": (SIZE, SIZE, 3), "names": ["height", "width", "channels"]}
    features = {
        "observation.images.top": {"dtype": "video", **camera},
        "observation.images.wrist": {"dtype": "image", **camera},
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
        "action": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
    }
    data = LeRobotDataset.create("toy/toy", 30, features, root, video_backend="pyav")
    for (positions, pixels, actions), task in zip(EPISODES, TASKS, strict=True):
        for values in zip(pixels, pixels, positions, actions, strict=True):
            frame = dict(zip(features, values, strict=True))
            data.add_frame(frame, task) if old else data.add_frame({**frame, "task": task})
        data.save_episode()
    if not old:
        data.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)


def swm():
    from stable_worldmodel.data.formats.hdf5 import HDF5Writer
    from stable_worldmodel.data.formats.lance import LanceWriter

    for writer in (HDF5Writer(HERE / "swm.h5"), LanceWriter(HERE / "swm.lance")):
        with writer:
            writer.write_episodes(
                {
                    "pixels": list(pixels[:, :16, :16]),
                    "proprio": list(positions),
                    "state": list(-positions),
                    "action": [*actions[:-1], np.full(2, np.nan, np.float32)],
                    "reward": list(np.zeros(len(actions), np.float32)),
                }
                for positions, pixels, actions in EPISODES
            )


if __name__ == "__main__":
    {"lerobot": lerobot, "swm": swm}[sys.argv[1]]()
