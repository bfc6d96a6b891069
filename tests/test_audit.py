import json

import numpy as np
import pytest
import torch

import plannable
from benchmarks.audit import planted_faults
from plannable import Episode, PlannableError
from plannable.audit import gauge

CHECKS = {
    "nuisance",
    "offline",
    "collapse",
    "prediction",
    "straightness",
    "conditioning",
    "excitation",
    "identifiability",
    "rowspace",
    "selection",
    "gauge",
}
MARKUP = "<script>alert(1)</script><b>$x^$"


pytestmark = pytest.mark.usefixtures("quick_audit")


def test_a_healthy_model_passes_and_its_report_reads(room_model, room_data, tmp_path, cli, viewed):
    report = tmp_path / "report.html"
    output = cli("audit", room_model, room_data.path, "--out", report, "--env", "tworoom", "--strict")
    findings = {finding["check"]: finding for finding in output["findings"]}
    assert set(findings) == CHECKS
    assert {finding["verdict"] for finding in findings.values() if finding["check"] != "offline"} <= {"pass", "warn"}
    assert findings["offline"]["verdict"] == "skipped"  # since its actions are no targets
    assert len(findings["gauge"]["figures"]["costs"]["reach"]["success"]) == 1 + len(gauge.BUDGETS)
    assert "--overwrite" in cli("audit", room_model, room_data.path, "--out", report, fails=True)
    assert report.stat().st_size < 10e6
    page = viewed(report.as_uri())
    assert page.locator("h2").first.inner_text() == "Verdicts"
    assert (page.locator("article").count(), page.locator("img").count() > 20) == (10, True)


def test_each_planted_fault_leads(room_model, room_data, tmp_path):
    for cause, (model, data, options) in planted_faults(
        plannable.load(room_model, "cpu"), room_data, tmp_path, 0
    ).items():
        lead = plannable.run_audit(model, data, env="tworoom" if "cost" in options else None, **options).leading
        assert (lead.cause, lead.verdict) == (cause, "fail")
        assert lead.fix


def test_strict_fails_a_build(room_model, room_data, cli, capsys):
    with pytest.raises(SystemExit) as stop:
        cli("audit", room_model, room_data.path, "--chart", "torch:tanh", "--strict")
    assert (stop.value.code, json.loads(capsys.readouterr().out)["leading"]) == (3, "gauge")


def test_a_users_own_model_with_no_state_and_markup_in_its_names(tmp_path, rng, viewed):
    def episode():
        actions = rng.uniform(-1, 1, (12, 2)).repeat(5, 0)
        return Episode({MARKUP: rng.normal(size=2) + np.cumsum([[0, 0], *actions], 0) / 10}, actions)

    data = plannable.write_dataset([episode() for _ in range(40)], tmp_path / "data", origin={"tasks": [MARKUP]})
    model = plannable.wrap(lambda x: x, lambda z, a: z[:, -1] + a[:, -1].sum(1) / 10, data)
    audit = plannable.run_audit(model, data)
    assert audit["prediction"].figures["error"] < 1e-9
    assert audit["conditioning"].figures["condition"] == pytest.approx(1, abs=0.2)
    assert audit["identifiability"].verdict == audit["rowspace"].verdict == "skipped"
    assert audit["selection"].figures["costs"]["latent"]["spearman"] > 0.5
    json.dumps(audit.to_json(), allow_nan=False)
    plannable.write_audit(audit, tmp_path / "report.html")
    assert "<script>" not in (tmp_path / "report.html").read_text()
    with pytest.raises(PlannableError, match="predict must give"):
        plannable.run_audit(plannable.wrap(lambda x: x, lambda z, a: z, data), data)
    constant = plannable.wrap(torch.ones_like, lambda z, a: z[:, -1], data)
    plannable.write_audit(audit := plannable.run_audit(constant, data), tmp_path / "constant.html")
    assert audit.leading.cause == "collapsed encoder"
    assert viewed((tmp_path / "report.html").as_uri()).inner_text("body").count(MARKUP) == 2


def test_what_if_draws_where_the_spot_goes(room_model, rng):
    model = plannable.load(room_model, "cpu")
    start = plannable.envs.tworoom.TwoRoom().observe(np.array([[60.0, 110.0]]), 224, rng)[0]
    plans = {"down": np.tile([0, 1], (10, 1)), "up": np.tile([0, -1], (10, 1)), "wild": np.full((10, 2), 9)}
    view = plannable.what_if(model, start, plans)
    for name, y in (("down", 160), ("up", 60)):
        frame = view.futures[name].frames[-1].astype(int)
        assert abs((frame[..., 0] - frame[..., 1]).max(1).argmax() * 7 + 3.5 - y) < 12
    assert [future.steps for future in view.futures.values()] == [2, 2, 0]
    assert view.image().width > 300
