"""Several machines, saving in the background, and data that ranks share."""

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
from toys import Denoiser, Points, Slow, assert_close_weights, assert_identical, under_way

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
    words = ["-m", "trainlab", "train", "test_sharding:deep", "--steps=5", "--shard", f"--out={tmp_path}", "--json"]
    done = subprocess.run(
        [sys.executable, *launcher, *words], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.returncode == 0 and json.loads(done.stdout)["status"] == "finished", done.stderr
    assert "rank 1 of 2" in (tmp_path / "logs/rank-1.log").read_text()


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
