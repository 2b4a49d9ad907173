"""Each shortcut gives the plain result, and the GPU's path is followed as far as a CPU can."""

import copy
import json
import shutil
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch
from test_phases import Gan
from test_portrait import TINY
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from toys import Denoiser, Points, Slow, assert_close_weights, assert_same_run, fit_until, under_way

import trainlab as tl
from trainlab.engine.base.processes import Group
from trainlab.engine.data.loading import to_device
from trainlab.engine.session.fit import trial_job
from trainlab.engine.train.runtime import compiled
from trainlab.engine.train.step import Trainer

CPU = Group(torch.device("cpu"))
SMALL = {
    "segmentation": dict(multipliers=(1, 1), learn_sigma=True, timestep_sampler="uniform"),
    "text": dict(data="brackets", preset="short-brackets", blocks=1),
    "speech": dict(depths=(1, 1, 0, 1, 0)),
    "image": dict(embedder="random", synthetic_pairs=16, depths=(1, 1)),
    "portrait": TINY | dict(stage="full", scales=2),
}


def job_of(setup, **changes):
    return trial_job(setup.recipe, setup.train, **dict(steps=9, batch_size=4) | changes)


@pytest.fixture(scope="module", params=SMALL)
def small(request):
    return import_module(f"trainlab.recipes.{request.param}.commands").experiment(**SMALL[request.param])


def test_the_loop_equals_a_plain_one(tmp_path):
    class Plain(Denoiser):
        previews = tl.Recipe.previews

        def loss(self, batch):
            return (self.net.eval()(batch["x"]) - batch["y"]).square().mean()

    items = [{"x": x, "y": x.flip(0)} for x in Points().points]
    run = tl.fit(ours := Plain(), items, out=tmp_path, steps=20, batch_size=8, clip=0.3, lr=0.01)
    job, theirs = job_of(tl.Experiment(ours, items), batch_size=8), Plain()
    optimizer = torch.optim.AdamW(theirs.parameters(), 0.01)
    for step in range(1, 21):
        optimizer.zero_grad()
        (loss := theirs.loss(torch.utils.data.default_collate([items[n] for n in job.examples(step)]))).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert run.latest["train/loss"] == pytest.approx(loss.item())


class Readings(TorchDispatchMode):
    """Counts the operations for which a CPU would have to wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.count += any(name in str(operation) for name in ("_local_scalar_dense", "nonzero", "masked_select"))
        return operation(*arguments, **options or {})


def test_a_sync_free_phase_reads_nothing_and_skips_what_an_ordinary_one_does():
    class Normalised(Denoiser):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        def loss(self, batch):
            return super().loss(self.norm(batch * (torch.nan if tl.progress().step == 3 else 1)))

    states, readings = [], []
    for sync_free in (False, True):
        job = job_of(tl.Experiment(Normalised(), Points()), micro_batch=2, clip=0.1)
        trainer = Trainer(job.recipe, job.settings, CPU)
        trainer.phases[0].sync_free, stream = sync_free, job.batches(1, CPU)
        with Readings() as seen:
            for _ in range(5):
                trainer.step(next(stream), 1)
        trainer.step(next(stream), 1, report=True)
        assert trainer.metrics(6)["train/skipped"] == 1
        states.append(job.recipe.state_dict()), readings.append(seen.count)
    torch.testing.assert_close(*states)
    assert readings[0] > 0 == readings[1]


def test_no_loss_reads_a_value_from_its_device(small, monkeypatch):
    """A tensor on the meta device has no values, so any reading raises."""
    job, meta = job_of(small), torch.device("meta")
    batch = next(job.batches(1, CPU)).microbatches[0].data
    small.recipe.loss(batch)  # loads any helpers
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which knows no meta device
    recipe = copy.deepcopy(small.recipe).to(meta)
    loss = recipe.loss(to_device(batch, meta))
    assert loss.value.is_meta and not torch.is_tensor(loss.weight)


def test_networks_compile_whole_and_once(small):
    graphs, losses = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def train():
        job = job_of(small)
        job.recipe = tl.private_copy(small.recipe)
        trainer, stream = Trainer(job.recipe, job.settings, CPU), job.batches(1, CPU)
        yield job.recipe
        for step in range(1, 7):
            trainer.step(next(stream), 1, report=True)
            yield trainer.metrics(step)["train/loss"]

    torch.compiler.reset()
    with compiled(next(fast := train()), backend=backend, fullgraph=True):
        losses.append(next(fast))
        at_first = len(graphs)
        losses += fast
    assert 0 < at_first == len(graphs) and losses == pytest.approx(list(train())[1:], rel=1e-4)


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs g++")
def test_compile_changes_nothing_beyond_rounding(tmp_path):
    recipe = Denoiser()
    fast = tl.fit(recipe, Points(), Points(9), out=tmp_path / "a", steps=5, lr=0.1, compile=True)
    assert_close_weights(fast, tl.fit(Denoiser(), Points(), out=tmp_path / "b", steps=5, lr=0.1))
    assert torch._dynamo.utils.counters["inductor"] and "forward" not in vars(recipe.net)


def test_channels_last_weights_resume_exactly(tmp_path, monkeypatch):
    class Convolving(Denoiser):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)

        def loss(self, batch):
            return super().loss(self.conv(batch[:, :, None, None] * torch.arange(9.0).view(3, 3)).mean(dim=(2, 3)))

    fit_until(3, monkeypatch, Convolving(), Points(), out=tmp_path / "a", steps=6)
    assert_same_run(*(tl.fit(Convolving(), Points(), out=tmp_path / name, steps=6) for name in "ab"))


def test_gradients_are_exchanged_once_a_step_and_a_profile_changes_nothing(tmp_path):
    settings = dict(steps=10, batch_size=12, micro_batch=2, lr=0.1)
    run = tl.fit(Gan(), Points(), out=tmp_path / "a", processes=2, profile=3, **settings)
    assert_close_weights(run, tl.fit(Gan(), Points(), out=tmp_path / "b", **settings))
    table = run.profile()
    assert list(table.index) == ["data", "forward", "backward", "communication", "update"] and (table > 0).all().all()
    names = [event["name"] for event in json.loads((run.path / "profile/trace-1.json").read_text())["traceEvents"]]
    assert names.count("backward") == 12
    # In each of two steps: for each phase, who has gradients, the gradients and the totals; then any requests.
    assert names.count("c10d::allreduce_") == 2 * (2 * 3 + 1)


def test_a_live_run_can_be_profiled(tmp_path):
    run = tl.fit(Slow(), Points(), out=tmp_path, steps=10**6, wait=False)
    try:
        assert under_way(tmp_path).profile(steps=3).loc["forward", "rank 0"] >= 5
    finally:
        run.stop()
