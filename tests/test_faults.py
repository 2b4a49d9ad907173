"""Each fault of docs/faults.md, caused for real."""

import math
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
import pytest
import torch
from test_phases import Gan
from torch import nn
from toys import (
    Denoiser,
    Points,
    Slow,
    assert_close_weights,
    assert_identical,
    assert_same_run,
    eventually,
    fit_until,
    processes_of,
    snapshot,
    under_way,
)

import trainlab as tl


@pytest.mark.cold
def test_kills_of_a_worker_the_supervisor_and_the_caller_change_nothing():
    soak = Path(__file__).parents[1] / "benchmarks/soak.py"
    done = subprocess.run([sys.executable, soak, "--kills", "3"], capture_output=True, text=True)
    assert done.returncode == 0 and "bit for bit" in done.stdout, done.stderr


@pytest.mark.parametrize("processes", [1, 2])
def test_sigterm_to_every_process_saves_and_exits_cleanly(start, tmp_path, processes):
    caller = start(steps=10**6, processes=processes, workers=1)
    run = under_way(tmp_path / "run")
    family = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children(recursive=True)]
    assert len(family) == (2 if processes == 1 else 6)
    for process in reversed(family):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    printed, errors = caller.communicate(timeout=60)
    assert caller.returncode == 0 and "returned" not in printed and "Traceback" not in errors, errors
    assert run.status == "stopped" and run.checkpoints[-1] == run.step and not processes_of(run.path)


def test_sigterm_goes_on_to_the_programs_own_handler_and_the_command_reports(tmp_path, call):
    heard, previous = [], signal.getsignal(signal.SIGTERM)
    script = tmp_path / "preempted.py"
    script.write_text(
        "import signal, toys, trainlab as tl\n"
        "class Preempted(toys.Denoiser):\n"
        "    def after_step(self, notes):\n"
        "        if tl.progress().step % 3 == 0: signal.raise_signal(signal.SIGTERM)\n"
        "def make(): return Preempted(), toys.Points()\n"
    )
    words = ("train", f"{script}:make", "--steps", 9, "--out", tmp_path / "run", "--json")
    assert (result := call(*words))["status"] == "stopped" and result["step"] == 3
    signal.signal(signal.SIGTERM, lambda *_: heard.append(tl.Run(tmp_path / "run").checkpoints[-1]))
    try:
        assert call(*words)["step"] == 6 and heard == [6]
    finally:
        signal.signal(signal.SIGTERM, previous)


def flip(file):
    raw = bytearray(file.read_bytes())
    raw[-4] ^= 1
    file.write_bytes(raw)


HARM = {"flip": flip, "truncate": lambda file: os.truncate(file, file.stat().st_size // 2), "delete": Path.unlink}
SETTINGS = dict(steps=12, save_every=4, keep=0, ema=0.5)


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("name", ["weights.safetensors", "optimizers.safetensors", "state.json", "checksums.json"])
def test_a_damaged_checkpoint_is_passed_over(tmp_path, monkeypatch, name, harm):
    run = fit_until(9, monkeypatch, Denoiser(), Points(), out=tmp_path / "a", **SETTINGS)
    HARM[harm](run.path / "checkpoints/step-9" / name)
    with run.directory.metrics_file.open("a") as file:
        file.write('{"step": 10, "train/lo')
    with pytest.warns(UserWarning) as heard:
        tl.fit(Denoiser(), Points(), out=run.path, **SETTINGS)
    assert "checksum" in str(heard[0].message) and "from step 8" in run.warnings[0] and "half a line" in run.warnings[1]
    assert_same_run(run, tl.fit(Denoiser(), Points(), out=tmp_path / "b", **SETTINGS))
    assert run.checkpoints == [12] and (run.path / "checkpoints/damaged-step-9").is_dir()


def test_damaged_weights_are_never_loaded(tmp_path):
    run = tl.fit(Denoiser(), Points(), out=tmp_path / "a", steps=8, save_every=4)
    flip(run.path / "checkpoints/step-8/weights.safetensors")
    with pytest.warns(UserWarning, match="from step 4"):
        assert_identical(run.weights(), run.weights(4))
    for use in (lambda: run.weights(8), lambda: run.fork(tmp_path / "b", 8, steps=9)):
        with pytest.raises(ValueError, match="step-8/weights.safetensors is damaged"):
            use()
    flip(run.path / "checkpoints/step-4/optimizers.safetensors")
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="No checkpoint .* is sound"):
        tl.fit(Denoiser(), Points(), out=run.path, steps=8)
    assert snapshot(tmp_path) == before


@contextmanager
def small_disk(folder):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=60m", "none", folder], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Cramped(Denoiser):
    """After step 5 something else takes all the room."""

    def after_step(self, notes):
        print("a chatty recipe " * 500)
        if tl.progress().step == 5 and (out := os.environ.get("CRAMP")):
            eventually(lambda: tl.Run(out).checkpoints)
            if os.path.ismount(Path(out).parent):
                with suppress(OSError), open(Path(out).parent / "filler", "wb") as filler:
                    shutil.copyfileobj(open("/dev/zero", "rb"), filler)  # noqa: SIM115
            else:
                resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))


@pytest.mark.parametrize("cause", ["a full disk", "a quota"])
def test_without_room_it_says_so_keeps_everything_and_tries_again(tmp_path, monkeypatch, cause):
    settings = dict(steps=60, batch_size=4, save_every=4, log_every=1, keep=0)
    (disk := tmp_path / "disk").mkdir()
    unbroken = tl.fit(Cramped(50_000), Points(), out=tmp_path / "unbroken", **settings)
    with small_disk(disk) if cause == "a full disk" else nullcontext():
        monkeypatch.setenv("CRAMP", str(disk / "run"))
        run = tl.fit(Cramped(50_000), Points(), out=disk / "run", wait=False, **settings)
        try:
            eventually(lambda: run.warnings)
            time.sleep(3)
            assert "disk is full" in run.warnings[0] and run.status == "running" and run.weights(4)
        finally:
            (disk / "filler").unlink(missing_ok=True)
            for process in processes_of(run.path):
                process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert_same_run(run.wait(120), unbroken)


class Spoilt(Denoiser):
    """The second half of the batch has a loss of NaN in step 3, an infinite gradient in step 5, and NaN from step 9."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def loss(self, batch):
        step = tl.progress().step if tl.progress().offset else 0
        value = super().loss(self.norm(batch * math.nan if step == 3 or step >= 9 else batch)).value
        if step == 5:
            value.register_hook(lambda gradient: gradient * math.inf)
        return value


@pytest.mark.parametrize("processes", [1, 2])
def test_nan_on_one_rank_is_skipped_on_all_and_ends_the_run_if_it_stays(tmp_path, processes):
    settings = dict(steps=50, batch_size=8, micro_batch=4, save_every=1, keep=50, processes=processes)
    with pytest.raises((tl.RunFailed, FloatingPointError)) as failure, pytest.warns(UserWarning, match="Step 3 was"):
        tl.fit(Spoilt(), Points(), out=tmp_path, **settings)
    run = tl.Run(tmp_path)
    examples = run.replay(9, recipe=Spoilt(), train=Points()).examples
    assert f"from step 9 to step 18; none was applied. Step 9 had the examples {examples}" in str(failure.value)
    assert run.history["train/skipped"][[3, 4, 5, 8]].tolist() == [1, 1, 2, 2]
    for before, skipped in ((2, 3), (4, 5), (8, 17)):
        assert_identical(run.weights(before), run.weights(skipped))
    assert all(value.isfinite().all() for step in run.checkpoints for value in run.weights(step).values())


def test_weights_that_an_update_spoils_are_not_saved(tmp_path):
    with pytest.raises(FloatingPointError, match="No checkpoint holds these weights"):
        tl.fit(Denoiser(), Points(), out=tmp_path, steps=5, save_every=1, schedule=lambda step: 1e44 ** (step == 3))
    assert tl.Run(tmp_path).checkpoints == [1, 2]


class Faulty(Denoiser):
    """The second rank misbehaves in step 3, while the first is busy for longer than anybody would wait."""

    def loss(self, batch):
        if tl.progress().step == 3:
            Path(os.environ["FAULT_AT"]).touch()
            self.misbehave() if tl.progress().offset else time.sleep(600)
        return super().loss(batch)

    def misbehave(self):
        raise KeyError("the second rank's mistake")


class Dies(Faulty):
    def misbehave(self):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    "recipe, said",
    [(Faulty, "(?s)Rank 1 raised.*in misbehave.*raise KeyError"), (Dies, "Rank 1 was killed by SIGKILL")],
)
def test_a_failing_rank_is_reported_without_waiting_for_the_others(tmp_path, monkeypatch, recipe, said):
    monkeypatch.setenv("FAULT_AT", str(moment := tmp_path / "moment"))
    with pytest.raises(tl.RunFailed, match=said):
        tl.fit(recipe(), Points(), out=tmp_path / "run", steps=9, processes=2)
    assert time.time() - moment.stat().st_mtime < 25  # the launcher alone would wait for 30
    assert tl.Run(tmp_path / "run").step == 2 and not processes_of(tmp_path)


def test_an_exception_in_a_data_worker_arrives_with_its_traceback(tmp_path):
    class Unreadable(Points):
        def __getitem__(self, index):
            if index == 7:
                raise OSError("example 7 is unreadable")
            return super().__getitem__(index)

    with pytest.raises(tl.RunFailed, match=r"(?s)Rank \d raised.*in __getitem__.*example 7 is unreadable"):
        tl.fit(Denoiser(), Unreadable(), out=tmp_path, steps=9, processes=2, workers=1)
    assert not processes_of(tmp_path)


class Stuck(Denoiser):
    def evaluate(self, batch):
        time.sleep(4 * (tl.progress().offset == 11))
        return {}

    def loss(self, batch):
        if self.training and tl.progress().step == 4 and tl.progress().offset == 22:
            self.wait_for_ever()
        return super().loss(batch)

    def wait_for_ever(self):
        threading.Event().wait()


class Locked(Stuck):
    def wait_for_ever(self):
        sum(range(10**15))  # compiled code that never lets another thread run


@pytest.mark.parametrize("recipe, valid", [(Stuck, Points(20)), (Locked, None)])
def test_a_hang_names_the_rank_and_slow_validation_is_none(tmp_path, recipe, valid):
    with pytest.raises(tl.RunFailed, match="(?s)after step 3.*Rank 0 hangs here.*in wait_for_ever") as failure:
        tl.fit(recipe(), Points(), valid, out=tmp_path, steps=9, valid_every=2, processes=2, timeout=2, micro_batch=11)
    assert "Rank 1" not in str(failure.value) and not processes_of(tmp_path)


def exhaust():
    torch.empty(2**60, dtype=torch.uint8)


class Hungry(Denoiser):
    """The second half of a batch fits only three examples at a time."""

    def loss(self, batch):
        value = super().loss(batch)
        if len(batch) > 3 and tl.progress().offset + len(batch) > 6:
            value.value.register_hook(lambda _: exhaust()) if self.training else exhaust()
        return value


def test_running_out_of_memory_suggests_auto(tmp_path):
    with pytest.raises(torch.OutOfMemoryError, match='micro_batch="auto", or a number below 12'):
        tl.fit(Hungry(), Points(), out=tmp_path, steps=4, batch_size=12)


@pytest.mark.parametrize("processes", [1, 2])
def test_auto_finds_a_microbatch_that_fits_and_keeps_the_batch(tmp_path, processes):
    settings = dict(steps=4, batch_size=12)
    with pytest.warns(UserWarning, match="micro_batch is now"):
        run = tl.fit(
            Hungry(), Points(), Points(9), out=tmp_path / "a", micro_batch="auto", processes=processes, **settings
        )
    assert run.settings["micro_batch"] == 3 and run.changes[-1] == dict(step=0, what="micro_batch", old="6", new="3")
    assert_close_weights(run, tl.fit(Hungry(), Points(), out=tmp_path / "b", micro_batch=3, **settings))
    assert run.replay(4).loss == pytest.approx(run.latest["train/loss"])
    longer = tl.fit(Hungry(), Points(), Points(9), out=run.path, micro_batch="auto", **settings | {"steps": 5})
    assert longer.settings["micro_batch"] == 3 and len(run.warnings) == 3 - processes


def test_auto_repeats_only_the_phase_that_failed(tmp_path):
    class HungryCritic(Gan):
        def critic_loss(self, real):
            return exhaust() if len(real) > 4 else super().critic_loss(real)

        def optimizers(self, lr):
            phases = super().optimizers(lr)
            phases["generator"].optimizer.register_step_post_hook(lambda *_: updates.append(1))
            return phases

    updates = []
    with pytest.warns(UserWarning):
        run = tl.fit(HungryCritic(), Points(), out=tmp_path, steps=3, batch_size=8, micro_batch="auto")
    assert len(updates) == 3 and run.history["train/critic/loss"].notna().all()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_live_run_is_refused_and_untouched(tmp_path, overwrite):
    class Intruded(Slow):
        def after_step(self, notes):
            if tl.progress().step == 3:
                before = snapshot(tmp_path)
                with pytest.raises(ValueError, match="being trained right now"):
                    tl.fit(Denoiser(), Points(), out=tmp_path, steps=9, overwrite=overwrite)
                assert snapshot(tmp_path) == before

    assert tl.fit(Intruded(), Points(), out=tmp_path, steps=4, save_every=1).checkpoints == [2, 3, 4]


def test_what_cannot_travel_is_named_before_launch(tmp_path):
    data, recipe = Points(), Denoiser()
    data.guard = threading.Lock()
    with pytest.raises(ValueError, match=r"train\.guard .*lock"):
        tl.fit(recipe, data, out=tmp_path / "run", steps=1, processes=2)
    for mode in ("w", "r", "rb"):
        with (
            (tmp_path / "notes.txt").open(mode) as recipe.net.notes,
            pytest.raises(ValueError, match=r"recipe\.net\.notes"),
        ):
            tl.fit(recipe, Points(), out=tmp_path / "run", steps=1, processes=2)
    assert not (tmp_path / "run/run.json").exists()
    assert tl.fit(Denoiser(), data, out=tmp_path / "run", steps=1).status == "finished"


@pytest.mark.parametrize("step", [4, 8])
def test_a_mistake_in_validation_costs_no_training(tmp_path, monkeypatch, step):
    class Fragile(Denoiser):
        def evaluate(self, batch):
            return {"share": 1 / (tl.progress().step - int(os.environ.get("FAIL_AT", 0)))}

    settings = dict(steps=8, valid_every=4, save_every=4, sample_every=4)
    monkeypatch.setenv("FAIL_AT", str(step))
    with pytest.raises(ZeroDivisionError):
        tl.fit(Fragile(), Points(), Points(9), out=tmp_path / "a", **settings)
    assert tl.Run(tmp_path / "a").checkpoints[-1] == step
    monkeypatch.delenv("FAIL_AT")
    mended, unbroken = (tl.fit(Fragile(), Points(), Points(9), out=tmp_path / name, **settings) for name in "ab")
    assert_identical(mended.weights("best"), unbroken.weights("best"))
    assert mended.history["valid/loss"].equals(unbroken.history["valid/loss"]) and mended.preview_steps == [4, 8]


def test_a_failure_before_any_checkpoint_does_not_leave_its_steps_in_the_recipe(tmp_path, monkeypatch):
    class Fragile(Denoiser):
        def after_step(self, notes):
            assert str(tl.progress().step) != os.environ.get("FAIL_AT")

    monkeypatch.setenv("FAIL_AT", "3")
    with pytest.raises(AssertionError):
        tl.fit(recipe := Fragile(), Points(), out=tmp_path / "a", steps=5)
    monkeypatch.delenv("FAIL_AT")
    assert_same_run(*(tl.fit(r, Points(), out=tmp_path / n, steps=5) for r, n in ((recipe, "a"), (Fragile(), "b"))))
