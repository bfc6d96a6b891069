"""What the demos share: collect, train, study the model, and write the report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from plannable.audit.running import run_audit
from plannable.demo.studies import DEMOS
from plannable.envs.collection import collect
from plannable.report.audit import audit_sections, headline
from plannable.report.figures import training_section
from plannable.report.page import write_report
from plannable.runtime.devices import pick_device
from plannable.runtime.errors import require, require_positive
from plannable.runtime.files import DATASET, MODEL, StrPath, check_free, check_no_file, write_json
from plannable.runtime.progress import Progress, silent
from plannable.training.train import train


def run_demo(
    env: str,
    out: StrPath,
    scale: float = 1.0,
    seed: int = 0,
    *,
    demos: StrPath | None = None,
    minutes: float | None = None,
    overwrite: bool = False,
    device: str = "auto",
    progress: Progress = silent,
) -> dict[str, Any]:
    (make_setup, make_study), out = DEMOS[env], Path(out)
    report, results = out / "report.html", out / "results.json"
    require_positive(scale=scale)
    require(demos is None or env == "pusht", "Only the pusht demo takes --demos.")
    setup = make_setup(pick_device(device), scale, demos)
    config = replace(setup.training, seed=seed)
    if minutes is not None:
        config = replace(config, steps=None, minutes=minutes)
    config.check()
    check_free(out / "model", MODEL, overwrite, [demos])
    check_free(out / "data", DATASET, overwrite, [demos])
    for path in (report, results):
        check_no_file(path, overwrite, [demos])
    episodes = max(10, setup.episodes)
    data = collect(setup.simulator, out / "data", episodes, seed=seed, overwrite=overwrite, progress=progress)
    model = train(data, out / "model", config, overwrite=overwrite, device=device, progress=progress)
    study = make_study(model, scale, demos, progress)
    audit = run_audit(model, data, env=env, seed=seed, progress=progress)
    summary = [*study.summary, f"The audit: {headline(audit)[0]}"]
    found = {**study.results, **audit.to_json()}
    write_json(results, found)
    sections = [*study.sections, training_section(model), *audit_sections(audit)]
    write_report(report, study.title, summary, sections, audit.findings)
    return {"report": str(report), "summary": summary, "held_out": model.record["held_out"], **found}
