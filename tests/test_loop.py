"""The ledger, verification, updating, imagination and the agent for real robots, all in one process."""

import sqlite3
from dataclasses import replace

import numpy as np
import pytest

import plannable
from benchmarks.learning import scores
from examples.fleet import Windy
from plannable import Fleet, Ledger, PlannableError, Trail, Transitions
from plannable.data.transitions import ANOMALOUS
from plannable.envs.collection import play
from plannable.envs.tworoom import WALL, TwoRoom
from plannable.fleet.verification import Partition, curate
from plannable.heads.prior import ActionPrior


@pytest.fixture(scope="module")
def model(room_model):
    return plannable.load(room_model, "cpu")


def logged(model, world, count, seed):
    """Episodes of 6 chunks, as transitions."""
    paths, actions = play(world, None, 30, seed, (0, count))
    latents = model.encode(world.observe(paths[:, ::5].reshape(-1, 2), 32, None)).latent.view(count, 7, -1).numpy()
    pairs = np.stack([latents[:, :-1], latents[:, 1:]], 2).reshape(6 * count, 2, -1)
    episodes = [f"{seed}-{i // 6}" for i in range(6 * count)]
    return Transitions(
        model.fingerprint(), episodes, np.tile(np.arange(6), count), Trail(pairs, actions.reshape(-1, 1, 5, 2))
    )


def test_surprise_tells_teleports_from_steps(model):
    normal, teleported = scores(model, 1000, 0)
    assert (teleported[:, None] > normal).mean() > 0.98
    assert (normal > ANOMALOUS).mean() < 0.01
    assert (normal > 1).mean() == pytest.approx(0.1, abs=0.05)


def test_the_ledger_stores_each_transition_once(model, tmp_path, cli):
    ledger, batch = Ledger(tmp_path / "a ledger.sqlite"), logged(model, TwoRoom(), 2, 0)
    assert [ledger.submit(batch), ledger.submit(batch), ledger.submit(batch, "'; DROP TABLE transitions; --")] == [
        12,
        0,
        12,
    ]
    clash = replace(batch, episodes=["new"] * 6 + batch.episodes[:6])
    for bad, cause in ((clash, "other values"), (replace(batch, encoder="another"), "encoder")):
        with pytest.raises(PlannableError, match=cause):
            ledger.submit(bad)
    ledger.exclude("'; DROP TABLE transitions; --")
    log = Ledger(ledger.path).recent(100)
    np.testing.assert_array_equal(log.after, batch.trails.latents[:, 1])
    assert (len(ledger), log.predecessors().tolist()) == (24, [*range(6)] * 2)
    assert cli("inspect", ledger.path)["contributors"]["local"]["transitions"] == 12
    assert "whole" in cli("import", ledger.path, "--out", tmp_path / "data", "--episodes", 0, 1, fails=True)


def test_other_files_are_no_ledgers(tmp_path):
    sqlite3.connect(tmp_path / "notes.db").execute("CREATE TABLE notes (text)")
    with pytest.raises(PlannableError, match="not a plannable ledger"):
        Ledger(tmp_path / "notes.db")
    Ledger(tmp_path / "new.db").close()
    sqlite3.connect(tmp_path / "new.db").execute("PRAGMA user_version = 9")
    with pytest.raises(PlannableError, match="version 9"):
        Ledger(tmp_path / "new.db")


@pytest.mark.parametrize("through", ["ledger", "fleet"])
def test_an_agent_reports_by_itself_and_its_reports_become_a_dataset(room_model, model, tmp_path, cli, rng, through):
    with Fleet(room_model, tmp_path, device="cpu") as fleet:
        direct = plannable.Agent(model, ledger=fleet.ledger, keep_observations=True)
        agent = direct if through == "ledger" else plannable.ServedAgent(fleet, keep_observations=True)
        room, state, frames, actions = TwoRoom(), np.array([[50.0, 180.0]]), [], []
        agent.reset(room.observe(np.array([[180.0, 180.0]]), 32, rng)[0])
        for step in range(21):
            state = np.array([[190.0, 30.0]]) if step == 20 else state
            frames.append(room.observe(state, 32, rng)[0])
            actions.append(agent.act(frames[-1]))
            state = room.step(state, actions[-1][None], rng)
        assert [(row["transitions"], row["anomalies"]) for row in fleet.ledger.contributors()] == [(4, 1)]
    cli("import", tmp_path / "ledger.sqlite", "--out", tmp_path / "data")
    (episode,) = plannable.open_dataset(tmp_path / "data")
    np.testing.assert_array_equal(episode.observations["pixels"], frames)
    np.testing.assert_array_equal(episode.actions, actions[:20])


def garbage(batch, rng):
    lies = replace(batch, trails=Trail(batch.trails.latents, -batch.trails.actions))
    shuffled = np.stack([batch.trails.latents[:, 0], rng.permutation(batch.trails.latents[:, 1])], 1)
    return lies, replace(batch, trails=Trail(shuffled, batch.trails.actions))


def test_a_wind_is_found_learned_and_rolled_back_despite_a_liar(room_model, model, tmp_path, rng):
    fresh = logged(model, Windy(), 100, 9)
    with Fleet(room_model, tmp_path, device="cpu") as fleet:
        for robot in range(3):
            fleet.submit(logged(model, Windy(), 150, robot), f"robot {robot}")
        fleet.submit(garbage(logged(model, TwoRoom(), 600, 5), rng)[0], "liar")
        places = TwoRoom().sample_states(500, rng)
        gaps = model.encode(TwoRoom().observe(places, 32, rng)).latent.numpy() - fleet.priorities(1)[0].latent
        assert places[np.square(gaps).sum(1).argmin(), 0] > WALL
        assert fleet.is_due(1000)
        before = fleet.submit(fresh, "robot 0").anomalies.mean()
        outcome = fleet.update(steps=500)
        assert (outcome.reason, outcome.suspects) == ("Every held-out check passed.", ["liar"])
        assert fleet.submit(logged(model, Windy(), 100, 10), "robot 1").anomalies.mean() < 0.02 < 0.08 < before
        with pytest.raises(PlannableError, match="Another process"):
            Fleet(room_model, tmp_path)
    with Fleet(room_model, tmp_path, device="cpu") as fleet:
        fleet.exclude("liar")
        assert fleet.versions.current.number == 1
        kept = fleet.versions.history
        assert (fleet.roll_back(), fleet.is_due(1)) == (0, False)
        fleet.versions.promote(outcome.model, kept[0]["contributors"])
        fleet.exclude("robot 2")
        assert (fleet.versions.current.number, list(tmp_path.glob("version-*"))) == (0, [])


def test_a_liar_cannot_hide_where_the_world_has_changed(model, tmp_path, rng):
    class Inside(TwoRoom):
        def sample_states(self, count, rng):
            return np.abs(super().sample_states(count, rng) - [WALL, 0]).astype(np.float32) + np.float32([WALL, 0])

    with Ledger(tmp_path / "ledger.sqlite") as ledger:
        for robot in range(3):
            ledger.submit(logged(model, Windy(), 300, robot), f"robot {robot}")
        for seed, world, count in ((5, Inside(), 300), (6, TwoRoom(), 60)):
            ledger.submit(garbage(logged(model, world, count, seed), rng)[0], "liar")
        assert curate(model, model, Partition(model), ledger.recent(10_000), ()).suspects == ["liar"]


@pytest.mark.parametrize("names", [["liar"], ["noise 1", "noise 2", "noise 3"]])
def test_garbage_promotes_nothing(room_model, model, tmp_path, rng, names):
    with Fleet(room_model, tmp_path, device="cpu") as fleet:
        fleet.submit(logged(model, TwoRoom(), 40, 0), "honest")
        for seed, name in enumerate(names, 1):
            fleet.submit(garbage(logged(model, TwoRoom(), 300, seed), rng)[name != "liar"], name)
        assert fleet.update(steps=150).model is None
        assert fleet.versions.current.number == 0


def test_imagined_episodes_end_at_goals_and_refusals(model, rng):
    env, frames = plannable.ImaginedEnv(model, 3), TwoRoom().observe(np.array([[60.0, 100.0], [60.0, 125.0]]), 32, rng)
    first, _ = env.reset(
        seed=0, options={"state": model.encode(frames[[0] * 3]), "goal": model.encode(frames[[1] * 3])}
    )
    seen, rewards, terminated, truncated, info = env.step(
        np.array([[0, 1], [0, -1], [9, 9]], np.float32)[:, None].repeat(5, 1)
    )
    assert seen in env.observation_space
    assert (info["stop"].tolist(), rewards.tolist()) == (["goal", "", "uncertain"], [1, 0, 0])
    assert (terminated.tolist(), truncated.tolist()) == ([True, False, False], [False, False, True])
    np.testing.assert_array_equal(seen["latent"][2], first["latent"][2])
    assert (env.step(env.action_space.sample())[0]["goal"] != first["goal"]).any(1).tolist() == [True, False, True]


def test_practice_teaches_an_untrained_prior(model):
    prior = model.heads[ActionPrior]
    blank = model.fork(model.heads.plus(ActionPrior(prior.settings, **prior.shape)))
    policies = blank, plannable.practise(blank, transitions=2048, steps=400)
    before, after = (
        plannable.evaluate(m, "tworoom", "hard", planner="prior", goals=40).success.value for m in policies
    )
    assert before < 0.2 < 0.6 < after


def test_a_fleet_distrusts_a_goal_that_it_has_never_seen(room_model, tmp_path, rng):
    here, there = TwoRoom().observe(np.array([[60.0, 150.0], [60.0, 100.0]]), 32, rng)
    with Fleet(room_model, tmp_path, device="cpu") as fleet:
        goals = fleet.encode(np.stack([there, there[..., ::-1]])).latent
        assert fleet.plan(fleet.encode(np.stack([here, here])), goals).status.tolist() == ["ok", "uncertain"]


def test_a_hold_does_not_make_a_known_place_look_unknown(room_model, tmp_path, rng):
    with Fleet(room_model, tmp_path, device="cpu") as fleet:
        states = fleet.encode(TwoRoom().observe(TwoRoom().sample_states(64, rng), 32, rng))
        goals, holds = np.roll(states.latent, 1, 0), np.zeros((64, 5, 2), np.float32)
        direct, after_hold = ((fleet.plan(states, goals, chunk).status == "ok").mean() for chunk in (None, holds))
    assert after_hold > direct - 0.05 > 0.7
