"""What a GPU or another platform needs, as far as it can be checked without one."""

import contextlib
import gc
import os
import subprocess
import sys
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import plannable
from plannable import Episode, TrainConfig
from plannable.audit import repair
from plannable.data.corpus import Corpus
from plannable.fleet import imagination, updating
from plannable.heads.base import fit_heads
from plannable.heads.memory import Memory
from plannable.heads.prior import ActionPrior
from plannable.inference.folding import optimised
from plannable.model import trainer as training
from plannable.model.dynamics import State
from plannable.model.table import LatentTable, uniform_below
from plannable.model.trainer import Objective, Trainer
from plannable.planning.sampling import SamplingPlanner
from plannable.policy.local import LocalPolicy
from plannable.runtime import devices, ranks
from plannable.runtime.devices import MAX_SHAPES, compiled
from plannable.tasks.observation import COSTS
from plannable.training.objectives import OBJECTIVES, FillObjective, RolloutObjective
from plannable.training.train import build_model

META = torch.device("meta")


class AsOnAGpu(TorchDispatchMode):
    """Meta tensors hold no values, so whatever waits for one fails by itself. This adds what the meta device allows."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for tensor in tree_leaves((arguments, options, result)):
            if isinstance(tensor, torch.Tensor):
                assert tensor.is_meta or not tensor.ndim, f"{function} has a CPU tensor"
                assert tensor.dtype != torch.float64 or not (tensor.is_meta or tensor.ndim), f"{function} has float64"
        return result


class NoUploads(torch.overrides.TorchFunctionMode):
    """A graph cannot capture a copy from the host."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        is_upload = function.__name__ in ("tensor", "as_tensor", "new_tensor") and not torch.is_tensor(arguments[-1])
        assert not is_upload, f"{function.__name__} copies from the host"
        return function(*arguments, **options or {})


def on_meta(thing, done=None):
    """Move every tensor that an object of the package can reach."""
    done = set() if done is None else done
    if isinstance(thing, torch.Tensor):
        return thing.to(META)
    if id(thing) not in done and (isinstance(thing, torch.nn.Module) or type(thing).__module__.startswith("plannable")):
        done.add(id(thing))
        if isinstance(thing, torch.nn.Module):
            thing.to(META)
        for name, value in list(getattr(thing, "__dict__", {}).items()):
            if name not in ("_parameters", "_buffers"):
                vars(thing)[name] = on_meta(value, done)
        return thing
    if type(thing) in (list, tuple):
        return type(thing)(on_meta(item, done) for item in thing)
    return {key: on_meta(value, done) for key, value in thing.items()} if type(thing) is dict else thing


@pytest.fixture(autouse=True)
def meta_autocast(monkeypatch):
    """torch has no autocast for the meta device, not even a disabled one."""
    autocast, enabled = torch.autocast, torch.is_autocast_enabled
    monkeypatch.setattr(torch, "autocast", lambda kind, *a, **k: autocast("cpu" if kind == "meta" else kind, *a, **k))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind="cpu": kind != "meta" and enabled(kind))


@pytest.fixture(scope="module", params=["continuous", "discrete"])
def trained(request, tmp_path_factory):
    """With a camera, sensors, a history, a state and passive episodes, so that every part exists."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("devices")
    episodes = [
        Episode(
            {"pixels": rng.integers(256, size=(41, 16, 16, 3), dtype=np.uint8), "joints": rng.normal(size=(41, 2))},
            None
            if index > 5
            else rng.normal(size=(40, 2))
            if request.param == "continuous"
            else rng.integers(3, size=(40, 1)),
            rng.normal(size=(41, 2)),
            None if index > 5 else rng.normal(size=40),
        )
        for index in range(8)
    ]
    data = plannable.write_dataset(episodes, folder / "data")
    plannable.train(data, folder / "model", TrainConfig(steps=2, batch=8, history=2), device="cpu")
    return SimpleNamespace(corpus=Corpus.open(data), load=lambda: plannable.load(folder / "model", "cpu"))


def step(objective, *batch):
    objective, batch = on_meta(objective.train()), on_meta(batch)
    with AsOnAGpu(), NoUploads():
        torch.stack(list(objective(*batch).values())).sum().backward()
        objective.after_step()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[torch.arange(2)],
        lambda x: x.double(),
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.new_tensor([1.0, 2.0]),
    ],
    ids=["cpu", "float64", "item", "mask", "upload"],
)
def test_the_check_sees_each_kind_of_mistake(mistake):
    x = torch.zeros(4, device=META)
    with pytest.raises((AssertionError, RuntimeError, NotImplementedError)), AsOnAGpu(), NoUploads():
        mistake(x)


def test_every_objective_keeps_to_its_device(trained, monkeypatch):
    corpus, ran = trained.corpus, set()
    actions, has = torch.zeros(4, 15, len(corpus.action_space.low)), torch.ones(4, 3, dtype=torch.bool)
    for preset, size in (("small", 16), ("pldm", 16), ("lewm", 28)):
        config = TrainConfig(preset, image_size=size, shift=2, rollout=2, straighten=0.1, history=2)
        objective = OBJECTIVES[config.recipe().training.objective](build_model(corpus, config.recipe()))
        step(objective, actions, has, torch.zeros(4, 4, size, size, 3, dtype=torch.uint8), torch.zeros(4, 4, 2))
        ran.add(type(objective))
    model = trained.load()
    table, points = LatentTable.encode(model, corpus), torch.randn(64, model.config.latent)
    rollouts = RolloutObjective(model.predictor.requires_grad_(), table, 16, 5)
    mixed = updating._Mixed.__new__(updating._Mixed)
    Objective.__init__(mixed)
    mixed.parts = torch.nn.ModuleDict({"old": rollouts})
    lessons = [
        points,
        points,
        points[:, 0],
        model.heads[ActionPrior].motion(model, points, points, points, points),
        torch.zeros(64, model.config.chunk),
    ]
    of_heads = []
    monkeypatch.setattr(Trainer, "finish", lambda trainer, *_: of_heads.append(trainer.objective))
    fit_heads(model, table, table.acted, 10)
    for objective in [
        *(objective.requires_grad_() for objective in of_heads),
        rollouts,
        FillObjective(model.encoder.requires_grad_(), torch.randn(64, len(model.encoder.owners)), 8),
        mixed,
        imagination._Practice(model.heads[ActionPrior].requires_grad_(), lessons, 8),
        repair._Realign(lambda z: -z, points),
        repair._Refit(lambda z: -z, points, model, "reach"),
    ]:
        step(objective)
        ran.add(type(objective))

    def kinds(base):
        return {kind for each in base.__subclasses__() for kind in (each, *kinds(each))}

    assert {kind for kind in kinds(Objective) if not kind.__subclasses__() and "plannable" in kind.__module__} <= ran


def test_every_search_keeps_to_its_device(trained):
    def constraint(latents):
        return latents[..., 0] > 1

    names = plannable.Recipe().planning.strategies
    settings = [{"planner": name} for name in names] + [{"cost": name, "planner": "guided"} for name in COSTS]
    settings = settings[: len(names)] if trained.corpus.action_space.choices else settings
    for options in [*settings, {"risk": 0.25}, {"risk": 0.25, "constraint": constraint}, {"constraint": constraint}]:
        model = trained.load()
        search = LocalPolicy(model, **options, fast=False, guard=False)
        if isinstance(planner := search.strategy.search, SamplingPlanner):
            search.strategy = replace(search.strategy, search=replace(planner, iterations=2, horizon=2))
        elif planner is not None:
            fewer = {name: 2 for name in ("iterations", "simulations", "horizon") if hasattr(planner, name)}
            search.strategy = replace(search.strategy, search=replace(planner, **fewer))
        search.generator, config = None, model.config
        shapes = [
            (3, 2, config.latent),
            (3, 1, config.chunk),
            (3,),
            (3, config.latent),
            (3, search.strategy.horizon, config.chunk),
        ]
        shapes += [(3, 2), (3, 2)] * (not model.codec.space.choices)
        inputs = [torch.zeros(shape, device=META, dtype=torch.bool if shape == (3,) else None) for shape in shapes]
        on_meta(search)
        with torch.no_grad(), AsOnAGpu(), NoUploads() if search._graphs else contextlib.nullcontext():
            for run in (search._quick, search._careful):
                assert run(*inputs)[0].shape == shapes[4]


def test_every_fitted_head_keeps_to_its_device(trained):
    model = trained.load().to(META)
    latents, chunks = (
        torch.zeros(3, 3, model.config.latent, device=META),
        torch.zeros(3, 2, model.config.chunk, device=META),
    )
    z, state = latents[:, 0], State(latents[:, :2], chunks[:, :1])
    uses = {
        "uncertainty": lambda part: model.trace(state, chunks).ood_score,
        "memory": lambda part: part.nearby(z)[0],
        "noise": lambda part: part.futures(model, state, chunks, part.draw((4, 2), None)),
        "surprise": lambda part: model.surprise_of(State(latents, chunks)),
        "prior": lambda part: part(
            z, z, z[:, 0], part.motion_in(model, state, state.command(model.config.action_width)), model.action_block
        )[0],
        "decoder": lambda part: part.bands(latents[:, None].expand(-1, 16, -1, -1), 0.9, None),
        "image_decoder": lambda part: part(z),
        "value": lambda part: part(latents, chunks),
        "logbook": lambda part: part.moments.latent,
        "anchors": lambda part: model.encoder(*part.inputs, present=part.present),
    }
    with torch.no_grad(), AsOnAGpu(), NoUploads():
        for name, part in model.heads.by_name.items():
            if name != "routes":  # which are looked up on the host, before a search
                assert uses.get(name, lambda part: part(z, z))(part).is_meta


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fast_copy_of_each_head_agrees_with_the_plain_one(room_model, dtype):
    model = plannable.load(room_model, "cpu")
    fast, latents = optimised(model, dtype), model.heads[Memory].latents[::97].float()
    for name in ("reach", "trm", "task", "prior"):
        inputs = (
            latents,
            latents.roll(7, 0),
            *[torch.full((len(latents),), 20.0), latents[:, :0], 5] * (name == "prior"),
        )
        assert "FastLinear" in repr(fast.heads.by_name[name])
        for quick, plain in zip(*(tree_leaves(x.heads.by_name[name](*inputs)) for x in (fast, model)), strict=True):
            assert (quick - plain).norm() / plain.norm() < (1e-5 if dtype == torch.float32 else 0.02)


def test_no_holder_of_a_graph_lies_in_a_reference_cycle(trained, tmp_path):
    model = trained.load()
    objective = RolloutObjective(
        trained.load().predictor.requires_grad_(), LatentTable.encode(model, trained.corpus), 8, 5
    )
    gc.disable()
    try:
        agent, trainer = (
            plannable.Agent(model, ledger=plannable.Ledger(tmp_path / "x.db")),
            Trainer(objective, 1e-3, 0, 0),
        )
        trainer.update()
        agent.reset(seen := {"joints": np.zeros(2)})
        agent.act(seen)
        holders = [weakref.ref(x) for x in (agent, agent.policy, trainer)]
        del agent, trainer
        assert [holder() for holder in holders] == [None] * 3
    finally:
        gc.enable()


def test_nothing_is_captured_while_garbage_is_collected_or_another_thread_draws(monkeypatch):
    captures, stream = [], SimpleNamespace(wait_stream=lambda other: None)
    fakes = {"Stream": stream, "current_stream": stream, "CUDAGraph": SimpleNamespace(replay=lambda: None)}
    for name, fake in (fakes | dict.fromkeys(("stream", "device"), contextlib.nullcontext())).items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, fake=fake: fake)
    monkeypatch.setattr(
        torch.cuda, "graph", lambda *a, **k: captures.append(gc.isenabled()) or contextlib.nullcontext()
    )
    function = devices.graphed(lambda x: (x,), torch.device("cuda"))
    with devices.drawing_random_numbers():
        thread = threading.Thread(target=lambda: [function(torch.zeros(1)) for _ in range(5)])
        thread.start()
        thread.join()
    assert not captures
    function(torch.zeros(1))
    assert (captures, gc.isenabled()) == ([False], True)


def test_a_rank_sets_its_gpu_before_it_allocates(monkeypatch):
    events = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    for name, fake in {"is_available": lambda: True, "device_count": lambda: 2, "set_device": events.append}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(ranks, "pick_device", lambda name: events.append(name) or torch.device(name))
    monkeypatch.setattr(ranks.dist, "init_process_group", events.append)
    with ranks.joined("auto"):
        assert events == [1, "cuda:1", "nccl"]


def test_each_step_seeds_its_devices_generator(monkeypatch):
    seeds, trainer = [], Trainer.__new__(Trainer)
    monkeypatch.setattr(torch.cuda, "default_generators", [SimpleNamespace(manual_seed=seeds.append)])
    trainer.device, trainer.seed = torch.device("cuda:0"), 0
    with torch.random.fork_rng([]):
        for trainer.step in (5, 6, 5):
            trainer._reseed()
    assert seeds[0] == seeds[2] != seeds[1]


def test_the_first_stages_trainer_is_gone_before_refining(tiny_data, tmp_path, monkeypatch):
    alive, made = [], weakref.WeakSet()
    monkeypatch.setattr(training, "expect_large_blocks", lambda: alive.append(len(made)))
    monkeypatch.setattr(Trainer, "_capture", lambda self, capture=Trainer._capture: made.add(self) or capture(self))
    plannable.train(tiny_data, tmp_path / "model", TrainConfig(steps=2, batch=8))
    assert alive[:2] == [0, 0]


def test_random_integers_are_uniform_and_in_range():
    torch.manual_seed(0)
    assert uniform_below(torch.full((30_000,), 3)).bincount().tolist() == pytest.approx([10_000] * 3, rel=0.03)


def test_each_thread_may_compile_many_shapes(monkeypatch):
    limits = []
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    thread = threading.Thread(target=compiled(lambda: limits.append(torch._dynamo.config.recompile_limit)))
    thread.start()
    thread.join()
    assert limits == [MAX_SHAPES]


def test_the_library_leaves_the_allocators_settings_alone(room_model, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr("plannable.runtime.process.ctypes", None)
    assert plannable.Agent.load(room_model).status == "idle"
    assert plannable.train(tiny_data, tmp_path / "model", TrainConfig(steps=2, batch=8)).heads


def test_running_out_of_memory_is_a_message(cli, monkeypatch):
    monkeypatch.setattr("plannable.training.train.train", lambda *a, **k: torch.empty(1 << 60, dtype=torch.uint8))
    assert "Out of memory" in cli("train", "data", "--out", "model", fails=True)


def test_output_survives_a_pipe_that_lacks_its_characters(tmp_path):
    plannable.write_dataset([Episode({"κ₊": np.eye(2)})], tmp_path / "data")
    command, env = (
        [sys.executable, "-m", "plannable", "inspect", tmp_path / "data"],
        os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert b"\\u03ba" in subprocess.run(command, env=env, capture_output=True, check=True).stdout


def test_triton_is_loaded_before_osmesa(monkeypatch, tmp_path):
    (tmp_path / "triton.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.setitem(sys.modules, "triton", None)
    del sys.modules["triton"]
    plannable.collect("CartPole-v1", tmp_path / "data", 1, observe="vector")
    assert sys.modules["triton"].__file__ == str(tmp_path / "triton.py")
