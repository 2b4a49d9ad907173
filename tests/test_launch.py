"""Real processes: starting them, interrupting them, and what is left afterwards."""

import os
import signal
import time

import pytest
import torch
from toys import Denoiser, Points, assert_identical, eventually, processes_of, under_way

import trainlab as tl


@pytest.mark.parametrize("processes", [1, 2])
def test_the_first_interrupt_saves_and_returns(start, tmp_path, processes):
    caller = start(steps=10**6, processes=processes, workers=1)
    run = under_way(tmp_path / "run")
    assert run.status == "running" and len(processes_of(run.path)) == (5 if processes == 2 else 0)
    os.killpg(caller.pid, signal.SIGINT)
    printed, errors = caller.communicate(timeout=60)
    assert caller.returncode == 0 and f"returned stopped {run.step}" in printed, errors
    assert run.checkpoints[-1] == run.step and not processes_of(run.path)
    assert "\r" not in errors and "stopped at step" in errors


@pytest.mark.parametrize("processes", [1, 2])
def test_the_second_interrupt_ends_it_at_once(start, tmp_path, monkeypatch, processes):
    monkeypatch.setenv("HANG", "1")
    caller = start(steps=50, processes=processes)
    run = under_way(tmp_path / "run")
    time.sleep(0.5)
    os.killpg(caller.pid, signal.SIGINT)
    eventually(run.directory.stop_file.exists)
    os.killpg(caller.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in caller.communicate(timeout=60)[1]
    assert run.status == "failed" and not processes_of(run.path)


def test_a_background_run_outlives_its_caller(start, tmp_path):
    assert "returned running" in start(steps=10**6, wait=False).communicate(timeout=120)[0]
    run = tl.Run(tmp_path / "run")
    try:
        under_way(run.path)
        with pytest.raises(ValueError, match="being trained"):
            tl.fit(Denoiser(), Points(), out=run.path, steps=1, overwrite=True)
        with pytest.raises(TimeoutError):
            run.wait(timeout=0.1)
    finally:
        run.stop()
    assert run.wait().status == "stopped" and run.checkpoints[-1] == run.step


@pytest.mark.cold
def test_two_runs_at_once_share_the_cores(tmp_path):
    class Threads(Denoiser):
        def evaluate(self, batch):
            return {"threads": torch.get_num_threads()}

    recipes = {name: Threads() for name in "ab"}
    runs = [
        tl.fit(r, Points(), Points(), out=tmp_path / n, steps=20, processes=2, wait=False) for n, r in recipes.items()
    ]
    assert [run.status for run in runs] == ["running"] * 2
    assert [run.wait().status for run in runs] == ["finished"] * 2
    assert_identical(dict(recipes["a"].state_dict()), runs[1].weights())
    assert runs[0].latest["valid/threads"] == max(1, torch.get_num_threads() // 2)
    assert not processes_of(tmp_path)


def test_more_processes_than_gpus_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="processes=2, but this machine has 1 GPU"):
        tl.fit(Denoiser(), Points(), out=tmp_path / "run", steps=1, processes=2)
    assert not (tmp_path / "run").exists()
