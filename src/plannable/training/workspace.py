"""The folder of an unfinished run, from which it can be resumed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from plannable.model.trainer import Trainer
from plannable.runtime import ranks
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import MODEL, Layout, check_free, read_json, staged_folder, write_json
from plannable.world import checkpoint

RUN, CHECKPOINT = "run.json", "checkpoint.safetensors"
UNFINISHED = Layout(RUN, ("config", "data"), r"checkpoint\.safetensors|cache-\d+\.bin|cache\.lock")


class Workspace:
    def __init__(self, out: Path, run: dict[str, Any]) -> None:
        """`run` identifies the settings and the data, which a resumed run has to share."""
        self.out, self.run = out, run
        self.folder = out.resolve().with_name(out.resolve().name + ".partial")

    def is_finished(self) -> bool:
        before = self._finished_run()
        return before is not None and before["data"] == self.run["data"] and not self._changed(before)

    def check_resumable(self) -> None:
        """Whoever resumes wants to keep their model, so this must not suggest replacing it."""
        if MODEL.describes(self.out) and not (self.folder / CHECKPOINT).exists():
            before = self._finished_run()
            difference = f" ({self._settings(before) or 'it used other data'})" if before else ""
            raise PlannableError(
                f"{self.out} is a finished model, and this is not the run that made it{difference}. --resume only "
                "continues an interrupted run. Train into another --out, which keeps this model."
            )

    def remove(self) -> None:
        UNFINISHED.remove(self.folder)

    def _finished_run(self) -> dict[str, Any] | None:
        return read_json(self.out / MODEL.manifest)["record"].get("run") if MODEL.describes(self.out) else None

    def _settings(self, before: dict[str, Any]) -> str:
        return ", ".join(f"--{k.replace('_', '-')} was {before['config'].get(k)}" for k in self._changed(before))

    def _changed(self, before: dict[str, Any]) -> list[str]:
        return [name for name, value in self.run["config"].items() if before["config"].get(name, value) != value]

    @contextmanager
    def opened(self, resume: bool, overwrite: bool) -> Iterator[None]:
        if ranks.rank() == 0:
            self._start(resume, overwrite)
        ranks.wait()
        self.folder.mkdir(parents=True, exist_ok=True)  # on a machine that shares no disk with the first
        try:
            yield
        except PlannableError:
            if not (self.folder / CHECKPOINT).exists():  # there is nothing to resume
                self.remove()
            raise

    def one_rank_at_a_time(self) -> FileLock:
        return FileLock(self.folder / "cache.lock")

    def save(self, trainer: Trainer, curve: list[dict[str, Any]], seconds: float) -> None:
        if ranks.rank() == 0:
            checkpoint.write_tensors(self.folder / CHECKPOINT, trainer.state(), {"curve": curve, "seconds": seconds})

    def restore(self, trainer: Trainer) -> tuple[list[dict[str, Any]], float]:
        """Continue from the first rank's checkpoint, if any. Returns its held-out curve and the seconds spent."""
        path = self.folder / CHECKPOINT
        saved = ranks.shared(checkpoint.read_tensors(path) if ranks.rank() == 0 and path.exists() else None)
        if saved is None:
            return [], 0.0
        trainer.restore(saved[0])
        return saved[1]["curve"], saved[1]["seconds"]

    def _start(self, resume: bool, overwrite: bool) -> None:
        if not (resume and (self.folder / CHECKPOINT).exists()):
            check_free(self.folder, UNFINISHED, overwrite=True)
        if (self.folder / CHECKPOINT).exists():
            if resume:
                before = read_json(self.folder / RUN)
                was = self._settings(before)
                require(before["data"] == self.run["data"], f"The run in {self.folder} used other data.")
                require(not was, f"To resume {self.folder}, repeat its settings: {was}.")
                return
            require(
                overwrite,
                f"{self.folder} holds an unfinished run. Pass --resume to continue it, or --overwrite to start again.",
            )
        with staged_folder(self.folder, UNFINISHED) as staging:
            write_json(staging / RUN, self.run)
