"""Real processes: starting them, their failures, interrupts, and what is left afterwards."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from toys import Denoiser, Points, assert_close_weights, assert_identical, eventually, processes_of

import trainlab as tl
from trainlab.engine.supervisor import reserve_port

SCRIPT = """
import os, sys, time
sys.path.insert(0, {tests!r})
import trainlab as tl
from toys import Denoiser, Points

class Slow(Denoiser):
    def loss(self, batch):
        time.sleep(600 if os.environ.get("HANG") and tl.progress().step > 3 else 0.01)
        return super().loss(batch)

run = tl.fit(Slow(), Points(), out={out!r}, **{settings!r})
print("returned", run.status, run.step)
"""


@pytest.fixture
def start(tmp_path):
    """Start a script that trains into tmp_path/run, as the leader of a process group like a terminal's job."""
    started = []

    def start(launcher=(), **settings):
        script = tmp_path / "train.py"
        script.write_text(SCRIPT.format(tests=str(Path(__file__).parent), out=str(tmp_path / "run"), settings=settings))
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        started.append(subprocess.Popen([sys.executable, *launcher, script], start_new_session=True, **pipes))
        return started[-1]

    yield start
    for caller in started:
        caller.kill()
        caller.communicate()


def under_way(out, step=3):
    eventually((out / "run.json").exists)
    eventually(lambda: tl.Run(out).step >= step)
    return tl.Run(out)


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


def test_workers_do_not_outlive_a_killed_caller(start, tmp_path):
    caller = start(steps=10**6, processes=2)
    run = under_way(tmp_path / "run")
    caller.kill()
    eventually(lambda: not processes_of(run.path) and run.status == "failed")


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


def test_two_runs_at_once(tmp_path):
    recipes = {name: Denoiser() for name in "ab"}
    runs = [tl.fit(r, Points(), out=tmp_path / n, steps=20, processes=2, wait=False) for n, r in recipes.items()]
    assert [run.status for run in runs] == ["running"] * 2
    assert [run.wait().status for run in runs] == ["finished"] * 2
    assert_identical(dict(recipes["a"].state_dict()), runs[1].weights())
    assert not processes_of(tmp_path)


class Faulty(Denoiser):
    def loss(self, batch):
        if tl.progress().step == 3 and tl.progress().offset:
            return self.misbehave()
        return super().loss(batch)

    def misbehave(self):
        raise KeyError("the second rank's mistake")


def test_a_workers_exception_arrives_with_its_own_traceback(tmp_path):
    with pytest.raises(tl.RunFailed, match="Rank 1 raised") as failure:
        tl.fit(Faulty(), Points(), out=tmp_path, steps=9, processes=2)
    assert 'raise KeyError("the second rank\'s mistake")' in str(failure.value) and "in misbehave" in str(failure.value)
    assert (tl.Run(tmp_path).status, tl.Run(tmp_path).step) == ("failed", 2) and not processes_of(tmp_path)


def test_a_killed_worker_is_named(tmp_path):
    class Dies(Faulty):
        def misbehave(self):
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(tl.RunFailed, match="Rank 1 was killed by SIGKILL"):
        tl.fit(Dies(), Points(), out=tmp_path, steps=9, processes=2)
    assert not processes_of(tmp_path)


def test_a_single_background_worker_reports_its_failure_too(tmp_path):
    run = tl.fit(Faulty(), Points(), out=tmp_path, steps=9, micro_batch=16, wait=False)
    with pytest.raises(tl.RunFailed, match="the second rank's mistake"):
        run.wait()


def test_what_cannot_travel_is_named_before_launch(tmp_path):
    data = Points()
    data.guard = threading.Lock()
    with pytest.raises(ValueError, match=r"train\.guard"):
        tl.fit(Denoiser(), data, out=tmp_path, steps=1, processes=2)
    assert tl.fit(Denoiser(), data, out=tmp_path, steps=1).status == "finished"


def test_processes_share_the_cores(tmp_path):
    class Threads(Denoiser):
        def evaluate(self, batch):
            return {"threads": torch.get_num_threads()}

    run = tl.fit(Threads(), Points(), Points(), out=tmp_path, steps=1, processes=2)
    assert run.history.loc[1, "valid/threads"] == max(1, torch.get_num_threads() // 2)


def test_more_processes_than_gpus_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="processes=2, but this machine has 1 GPU"):
        tl.fit(Denoiser(), Points(), out=tmp_path / "run", steps=1, processes=2)
    assert not (tmp_path / "run").exists()


def test_fit_joins_the_group_of_torchrun(start, tmp_path):
    settings = dict(steps=5, micro_batch=8)
    with reserve_port() as holder:
        address = ["--master-addr=127.0.0.1", f"--master-port={holder.getsockname()[1]}"]
        caller = start(["-m", "torch.distributed.run", "--nproc-per-node=2", *address], **settings)
        printed, errors = caller.communicate(timeout=180)
    assert caller.returncode == 0 and printed.count("finished") == 2, errors
    assert tl.Run(tmp_path / "run").settings["processes"] == 2
    assert_close_weights(tl.Run(tmp_path / "run"), tl.fit(Denoiser(), Points(), out=tmp_path / "alone", **settings))
