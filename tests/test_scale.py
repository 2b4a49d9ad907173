"""Several machines, sharded weights, saving in the background, and data that ranks share."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from toys import Denoiser, Points, Slow, assert_close_weights, assert_identical, checkpoint, fit_until, under_way

import trainlab as tl
from trainlab.engine.launch.supervisor import reserve_port
from trainlab.engine.store import checkpoints


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with reserve_port() as holder:
        yield holder.getsockname()[1]


def test_two_nodes_are_preempted_and_one_process_finishes_their_run(start, tmp_path, port):
    settings = dict(steps=10**6, micro_batch=8, ema=0.5)
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [start([*launcher, f"--node-rank={node}"], **settings) for node in (0, 1)]
    run = under_way(tmp_path / "run")
    psutil.Process(nodes[1].pid).children()[0].send_signal(signal.SIGTERM)
    for node in reversed(nodes):
        errors = node.communicate(timeout=60)[1]
        assert node.returncode == 0, errors
    assert (run.status, run.settings["processes"], run.checkpoints[-1]) == ("stopped", 2, run.step)
    settings["steps"] = run.step + 5
    tl.fit(Slow(), Points(), out=run.path, allow_changes=True, **settings)
    assert [change["what"] for change in run.changes] == ["steps"]
    assert_close_weights(run, tl.fit(Slow(), Points(), out=tmp_path / "alone", **settings), ema=0.5)


def test_the_command_joins_the_group_of_accelerate_launch(tmp_path, port):
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    words = ["-m", "trainlab", "train", "test_scale:deep", "--steps=5", "--shard", f"--out={tmp_path}", "--json"]
    done = subprocess.run(
        [sys.executable, *launcher, *words], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.returncode == 0 and json.loads(done.stdout)["status"] == "finished", done.stderr
    assert "rank 1 of 2" in (tmp_path / "logs/rank-1.log").read_text()


class Deep(Denoiser):
    """Blocks to shard, with tied weights, a scalar, a frozen helper, and a sampler that ranks run unequally often."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4)) for _ in range(3))
        self.blocks[2][0].weight = self.blocks[1][0].weight
        self.gain, self.teacher = nn.Parameter(torch.tensor(0.5)), nn.Linear(4, 4)
        self.register_buffer("held", torch.zeros(()))

    def frozen_modules(self):
        return [self.teacher]

    def loss(self, batch):
        for block in self.blocks:
            batch = batch + self.gain * block(batch)
        return super().loss(self.teacher(batch))

    def after_step(self, notes):
        state = self.blocks[0][0].weight
        self.held.fill_(getattr(state, "_local_tensor", state).numel())
        super().after_step(notes)

    def evaluate(self, batch):
        return {"far": sum(self.blocks[0](batch).mean() for _ in range(1 + tl.progress().offset))}


def deep():
    return Deep(), Points(), Points(21)


def test_a_sharded_run_equals_a_plain_one_and_each_resumes_the_other(tmp_path, monkeypatch):
    settings = dict(steps=12, batch_size=12, micro_batch=2, lr=0.01, clip=0.5, ema=0.5, ema_snapshots=4, valid_every=3)
    plain, out = tl.fit(*deep(), out=tmp_path / "plain", **settings), tmp_path / "mixed"
    fit_until(4, monkeypatch, *deep(), out=out, **settings)
    assert fit_until(8, monkeypatch, *deep(), out=out, processes=3, shard=True, **settings).weights()["held"] == 12
    mixed = tl.fit(*deep(), out=out, **settings)
    ours, theirs = checkpoint(mixed), checkpoint(plain)
    torch.testing.assert_close(*(files.pop("optimizers")["main"]["state"] for files in (ours, theirs)))
    torch.testing.assert_close(ours, theirs)
    assert_close_weights(mixed, plain, ema_length=0.07)
    assert (mixed.history - plain.history).drop(columns="speed/examples_per_second").abs().max().max() < 1e-4


def test_the_image_recipe_shards(tmp_path):
    from trainlab.recipes.image.commands import experiment

    runs = []
    for shard in (False, True):
        torch.manual_seed(0)
        setup = experiment(embedder="random", synthetic_pairs=16, sample_steps=1, checkpointing=True, dropout=0)
        sizes = dict(steps=3, batch_size=4, micro_batch=4 - 2 * shard, processes=1 + shard)
        runs.append(setup.fit(out=tmp_path / str(shard), shard=shard, **sizes))
    for name in ("train/loss", "train/grad_norm"):
        assert runs[1].history[name].tolist() == pytest.approx(runs[0].history[name].tolist(), rel=1e-3)
    assert runs[1].load().contrast.shape == () and runs[1].previews()


@pytest.mark.parametrize(
    "more, said", [(dict(micro_batch=11), "same number"), (dict(micro_batch="auto"), "as a number")]
)
def test_what_sharding_cannot_do_is_refused(tmp_path, more, said):
    with pytest.raises(ValueError, match=said):
        tl.fit(*deep(), out=tmp_path, steps=1, processes=2, shard=True, **more)


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    moved_on, write = threading.Event(), checkpoints.save_state

    class Wide(Denoiser):
        def after_step(self, notes):
            if tl.progress().step == 5:
                moved_on.set()

    def slowly(state, path):
        assert moved_on.wait(60), "training waited for the disk"
        write(state, path)

    monkeypatch.setattr(checkpoints, "save_state", slowly)
    longer, shorter = (tl.fit(Wide(50_000), Points(), out=tmp_path / str(n), steps=n, save_every=3) for n in (6, 3))
    assert_identical(longer.weights(3), shorter.weights())
    assert (tmp_path / "3/checkpoints/step-3/weights.safetensors").stat().st_mode == (
        tmp_path / "3/run.json"
    ).stat().st_mode


def test_ranks_share_one_copy_of_data_in_memory(tmp_path):
    class Table:
        def __init__(self):
            self.rows, self.array = list(torch.ones(5000, 10_000)), np.ones((5000, 10_000), np.float32)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            total = sum(row.sum() for row in self.rows) + self.array.sum()  # touches every page
            memory = psutil.Process(os.getpid()).memory_info()
            return torch.tensor([total, memory.rss - memory.shared, memory.shared, 0])

    class Gauge(Denoiser):
        def evaluate(self, batch):
            return dict(zip(("total", "private", "shared"), batch.mean(dim=0), strict=False))

    found = tl.fit(Gauge(), Points(), Table(), out=tmp_path, steps=1, batch_size=2, processes=2).latest
    own = psutil.Process().memory_info()
    assert found["valid/total"] == pytest.approx(1e8) and found["valid/shared"] > 4e8
    assert found["valid/private"] < own.rss - own.shared
