import asyncio
import base64
import contextlib
import http.client
import io
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from PIL import Image

import plannable
from benchmarks.serving import ACTIONS, FRAMES, kills, made_up, served
from plannable import Client, PlannableError
from plannable.service.access import Refusal
from plannable.service.client import Unavailable
from plannable.service.predictions import Batcher

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def url(room_model, tmp_path_factory):
    with served(room_model, tmp_path_factory.mktemp("fleet"), "--device", "cpu", "--body-bytes", 2_000_000) as address:
        yield address


def ask(url, path, body=None, **headers):
    link = http.client.HTTPConnection(url.removeprefix("http://"))
    content = None if body is None else json.dumps(body)
    link.request("GET" if body is None else "POST", path, content, {"Content-Type": "application/json", **headers})
    response = link.getresponse()
    return response.status, response.read().decode()


def test_the_client_agrees_with_the_local_model(url, room_model):
    client, model = Client(url), plannable.load(room_model, "cpu")
    actions = np.stack([ACTIONS, 9 * ACTIONS, -ACTIONS])[None].repeat(2, 0)
    results = []
    for side in (client, model):
        one = side.observe(side.encode(FRAMES[0]), ACTIONS[:5], FRAMES[1])
        options = ACTIONS.reshape(5, 5, 2)
        tree = side.branch(one, options if side is client else lambda states, o=options: o, k=2, depth=3)
        rollout, single = side.rollout(side.encode(FRAMES[:2]), actions, FRAMES[2]), side.rollout(one, ACTIONS)
        found = [each.step for each in side.similar(one)]
        results.append(
            [one.latent, tree.latents, rollout.latents, rollout.steps, single.steps, found, rollout.stop, tree.stop]
        )
    for remote, local in zip(*results, strict=True):
        same = np.testing.assert_array_equal if np.asarray(local).dtype.kind == "U" else np.testing.assert_allclose
        same(remote, local, **({} if np.asarray(local).dtype.kind == "U" else {"atol": 1e-4}))


def test_a_client_drives_and_reports_without_torch(url):
    program = f"""
import sys, numpy as np, plannable
client = plannable.Client({url!r}, contributor="no torch")
frames = np.array({FRAMES[:12].tolist()}, np.uint8)
for agent in (client.agent(), plannable.RobotAgent(client, rate=1000, actions="relative")):
    agent.reset(frames[-1])
    [agent.act(frame) for frame in frames[:11]]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-"], input=program, text=True, check=True)
    assert {row["name"]: row["transitions"] for row in Client(url).describe()["contributors"]}["no torch"] >= 2


def test_concurrent_requests_get_their_own_answers(url):
    client = Client(url)
    states = [client.encode(frame) for frame in FRAMES[:24]]
    alone = [client.rollout(state, ACTIONS).latents for state in states]
    with ThreadPoolExecutor(24) as pool:
        np.testing.assert_allclose(
            [r.latents for r in pool.map(lambda s: client.rollout(s, ACTIONS), states)], alone, atol=1e-4
        )


def test_a_batch_is_shared_a_fault_is_not_and_a_long_queue_is_refused():
    sizes = []

    def work(rows):
        sizes.append(len(rows["x"]))
        time.sleep(0.01)
        if (rows["x"] < 0).any():
            raise PlannableError("negative")
        return rows

    async def run(values, batcher):
        return await asyncio.gather(*(batcher({"x": np.array([v])}) for v in values), return_exceptions=True)

    first, fault, last = asyncio.run(run([1, -1, 2], batcher := Batcher(work, 8, 0.1)))
    assert (first["x"], str(fault), last["x"], sizes) == (1, "negative", 2, [3, 1, 1, 1])
    assert isinstance(asyncio.run(run(range(50), batcher))[-1], Refusal)


def test_plain_json_pictures_and_limits(url):
    def picture(image):
        image.save(buffer := io.BytesIO(), "PNG")
        return {"observation": {"image": base64.b64encode(buffer.getvalue()).decode()}}

    state = json.loads(ask(url, "/encode", picture(Image.fromarray(FRAMES[0])))[1])
    np.testing.assert_allclose(state["latents"], Client(url).encode(FRAMES[0]).latents, atol=1e-5)
    refused = json.loads(ask(url, "/rollout", {"state": state, "actions": [[9, 9]] * 5})[1])
    assert (refused["stop"], refused["steps"], refused["latents"][0][0]) == ("uncertain", 0, None)
    options = ACTIONS.reshape(5, 5, 2).tolist()
    for path, body, status, cause in (
        ("/encode", picture(Image.new("1", (9000, 9000))), 413, "pixels"),
        ("/branch", {"state": state, "options": options, "k": 5, "depth": 9}, 413, "nodes"),
        ("/rollout", {"state": state, "actions": options * 300}, 413, "rollouts"),
        ("/rollout", {"state": state, "actions": [[float("nan"), 0]] * 5}, 422, "finite"),
        ("/plan", {"state": state, "goal": [1, 2]}, 422, "shape"),
        ("/similar", {"state": {"latents": {"dtype": "uint8", "shape": [2**24, 2**24, 0], "data": ""}}}, 422, "large"),
        ("/encode", dict.fromkeys(range(50_000)), 413, "keys"),
        ("/rollback", {}, 422, "nothing to roll back"),
    ):
        assert (answer := ask(url, path, body))[0] == status
        assert cause in json.loads(answer[1])["error"]
    assert ask(url, "/encode", {}, **{"Content-Length": "3000000"})[0] == 413
    assert 'plannable_requests_total{route="/encode",status="200"}' in ask(url, "/metrics")[1]


def test_foreign_hosts_and_origins_are_refused(url, room_model, cli):
    assert [
        ask(url, "/health", **headers)[0] for headers in ({"Host": "example.org"}, {"Origin": "null"}, {"Origin": url})
    ] == [403, 403, 200]
    assert "--tokens" in cli("serve", room_model, "--host", "0.0.0.0", fails=True)


def test_tokens_name_contributors_and_updating_is_a_right(room_model, tmp_path, cli):
    robot, admin = (
        cli("token", *more, "--tokens", tmp_path / "tokens")["token"] for more in (["arm"], ["boss", "--may-update"])
    )
    assert robot not in (tmp_path / "tokens").read_text()
    with served(room_model, tmp_path / "fleet", "--tokens", tmp_path / "tokens") as url:
        basic = "Basic " + base64.b64encode(f"x:{robot}".encode()).decode()
        assert [ask(url, "/", **h)[0] for h in ({}, {"Authorization": "Bearer no"}, {"Authorization": basic})] == [
            401,
            401,
            200,
        ]
        client = Client(url, robot, contributor="boss")
        client.report(made_up(client, 3)())
        assert [row["name"] for row in client.describe()["contributors"]] == ["arm"]
        for change in (client.update, client.roll_back, lambda: client.exclude("boss")):
            with pytest.raises(PlannableError, match="may not change"):
                change()
        assert "too few" in Client(url, admin).exclude("arm")["reason"]
        agent = plannable.RobotAgent(client, rate=200, actions="relative")
        agent.reset(FRAMES[1])
    actions = [agent.act(FRAMES[0]) for _ in range(10)]
    agent._job[2].exception()
    np.testing.assert_array_equal([*actions, agent.act(FRAMES[0])], np.zeros((11, 2)))
    assert (agent.status, type(agent.fault)) == ("fault", Unavailable)


def test_stalled_uploads_keep_nobody_out(url):
    address, client = urlsplit(url), Client(url)
    head = f"POST /plan HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
    with contextlib.ExitStack() as stack:
        for framing in ("Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n", f"Content-Length: {32 << 20}\r\n\r\n{{") * 9:
            stack.enter_context(socket.create_connection((address.hostname, address.port))).sendall(
                (head + framing).encode()
            )
        state = client.encode(FRAMES[0])
        assert client.plan(state, state.latent).actions.shape[1:] == (2,)


def test_a_served_plan_keeps_to_the_limits_that_it_is_given(url):
    client = Client(url)
    decision = client.plan(
        client.encode(FRAMES[0]),
        client.encode(FRAMES[1]).latent,
        last_action=np.float32([1, -1]),
        max_change=np.float32([0.1, 0.2]),
    )
    changes = np.abs(np.diff([[1, -1], *decision.actions], axis=0))
    assert changes.any()
    assert (changes <= np.float32([0.1, 0.2])).all()


def test_kills_lose_and_double_nothing(room_model):
    result = kills(room_model, 2)
    assert result["acknowledged"] == result["stored"] > 0
    assert result["lost"] == result["uneven"] == 0


def test_the_status_page(url, viewed):
    client = Client(url, contributor=MARKUP)
    client.report(made_up(client, 200)())
    assert MARKUP not in ask(url, "/")[1]
    page = viewed(url)
    assert page.inner_text("h1") == "Model version 0"
    assert MARKUP in page.inner_text("#contributors")
    assert page.locator("#regions img").count() > 1
    assert page.locator("polyline").bounding_box()["width"] > 300


def test_requests_from_the_schema_cause_no_server_error(url):
    import schemathesis

    state = json.loads(ask(url, "/encode", {"observation": FRAMES[0, ::8, ::8].tolist()})[1])
    schema, statuses = schemathesis.openapi.from_url(f"{url}/openapi.json"), set()
    for operation in (result.ok() for result in schema.get_all_operations()):

        @settings(max_examples=20, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
        @given(operation.as_strategy())
        def check(case):
            statuses.add(case.call().status_code)
            if isinstance(case.body, dict) and "state" in case.body:  # which gets past the first checks
                case.body["state"] = state
                statuses.add(case.call().status_code)

        check()
    assert {200, 422} <= statuses
    assert max(statuses) < 500
