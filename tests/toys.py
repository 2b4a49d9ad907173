"""Small recipes and helpers that several test files share."""

import os
import signal
import time
from pathlib import Path

import pandas as pd
import psutil
import torch
from torch import nn

import trainlab as tl
from trainlab.engine.store.weights import load_state

DATA = Path(os.environ.get("TRAINLAB_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


class Points:
    """Examples with random augmentation."""

    def __init__(self, count=50):
        self.points = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] + 0.01 * torch.randn(4)


class Denoiser(tl.Recipe):
    """Dropout in the network and noise in the loss. It asks its own run to stop after the step in $STOP_AT."""

    def __init__(self, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 4))

    def loss(self, batch):
        noise = torch.randn_like(batch)
        error = self.net(batch + noise) - noise
        return tl.Loss(error.square().mean(), logs={"mae": error.abs().mean()})

    def previews(self, batch):
        return {"guess": tl.Image(self.net(batch + torch.randn_like(batch)))}

    def after_step(self, notes):
        step, _, out = os.environ.get("STOP_AT", "").partition(" ")
        if step == str(tl.progress().step):
            tl.Run(out).stop()


class Slow(Denoiser):
    """With $HANG set, it never gets past step 3."""

    def loss(self, batch):
        time.sleep(600 if os.environ.get("HANG") and tl.progress().step > 3 else 0.005)
        return super().loss(batch)


class Accident(Denoiser):
    """A file called like `kill-5` beside the run makes the last rank do that in step 5, once."""

    def __init__(self, folder, pause=0.0):
        super().__init__()
        self.folder, self.pause = str(folder), pause

    def loss(self, batch):
        is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        for file in Path(self.folder).glob(f"*-{tl.progress().step}") if is_last and not tl.progress().is_probe else ():
            file.unlink()
            if (what := file.name.split("-")[0]) == "raise":
                raise ZeroDivisionError("the user's own mistake")
            if what == "hang":
                time.sleep(600)
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[what])
        time.sleep(self.pause)
        return super().loss(batch)


def under_way(out, step=3):
    eventually((out / "run.json").exists)
    eventually(lambda: tl.Run(out).step >= step)
    return tl.Run(out)


def fit_until(step, monkeypatch, *args, out, **settings):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", f"{step} {out}")
        run = tl.fit(*args, out=out, **settings)
    assert (run.status, run.step) == ("stopped", step)
    return run


def checkpoint(run):
    """Every file of the last checkpoint."""
    files = (run.path / f"checkpoints/step-{run.step}").glob("*.safetensors")
    return {file.stem: load_state(file) for file in files if ".rank-" not in file.name}


def assert_identical(a, b):
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_identical(a[key], b[key])
    else:
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def assert_same_run(a, b):
    assert_identical(checkpoint(a), checkpoint(b))
    timeless = [run.history.drop(columns="speed/examples_per_second") for run in (a, b)]
    pd.testing.assert_frame_equal(*timeless, check_exact=True)


def assert_close_weights(a, b, **choice):
    torch.testing.assert_close(a.weights(**choice), b.weights(**choice), rtol=1e-4, atol=1e-5)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def processes_of(out):
    """The supervisor, ranks and data workers of a run, which all have its path in their command line."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        words = " ".join(process.info["cmdline"] or [])
        if "trainlab.engine.launch.supervisor" in words and str(out) in words:
            found.append(process)
    return found


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
