"""Kill a two-process run at seeded random moments, and check that it still ends as an unbroken run does.

    python benchmarks/soak.py [--kills 100] [--seed 0]

Each kill is a SIGKILL to a worker, the supervisor or the caller: while it starts, between steps, or during a save.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

import trainlab as tl
from trainlab.engine.store.weights import load_state

MOMENTS, VICTIMS = ("training", "saving", "starting"), ("caller", "supervisor", "worker")


class Noisy(tl.Recipe):
    """Large enough for its checkpoints to be written in the background."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 600), nn.Dropout(0.1), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 8))

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.net(batch + torch.randn_like(batch)) - batch).square().mean()


def call(out: Path, steps: int) -> None:
    sys.stdout = sys.stderr = (out.parent / "callers.log").open("a")
    data = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))
    intervals = dict(log_every=1, save_every=5, valid_every=15)
    tl.fit(Noisy(), data[:250], data[250:], out=out, steps=steps, processes=2, ema=0.9, schedule="cosine", **intervals)


def start(out: Path, steps: int) -> Any:
    caller = multiprocessing.get_context("fork").Process(target=call, args=(out, steps))
    caller.start()
    return caller


def until(condition: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + 180
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"Waited in vain for {what}.")
        time.sleep(0.002)
    return result


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def is_supervisor(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "supervise()" in " ".join(process.cmdline())
    return False


def kill_once(out: Path, steps: int, step: int, moment: str, victim: str, chance: random.Random) -> bool:
    """Returns whether the kill left a checkpoint half written."""
    caller = start(out, steps)
    top = psutil.Process(caller.pid)
    supervisor = until(lambda: next(filter(is_supervisor, top.children()), None), "a supervisor")
    run = tl.Run(out)
    if moment == "starting" and victim != "worker":
        time.sleep(chance.uniform(0, 2))
    else:
        until(lambda: len(supervisor.children()) == 2, "two workers")
    if moment != "starting":
        until(lambda: run.directory.progress()["activity"] != "starting" and run.step >= step, f"step {step}")
        time.sleep(chance.uniform(0, 0.05))
    family, saved = [top, supervisor, *supervisor.children()], max(run.checkpoints, default=0)

    def half_written() -> bool:
        return any(
            int(f.name.split(".")[1].removeprefix("step-")) > saved
            for f in run.directory.checkpoints.glob(".step-*.partial")
        )

    if moment == "saving":
        until(half_written, "a save")
    (chance.choice(family[2:]) if victim == "worker" else supervisor if victim == "supervisor" else top).kill()
    until(lambda: not any(map(is_alive, family)) and run.status != "running", "all processes to end")
    caller.join()
    if run.status != "failed":
        sys.exit(f"After a kill of the {victim} while {moment}, the run reads as {run.status}.")
    return half_written()


def outcome(out: Path, steps: int) -> tuple[Any, ...]:
    start(out, steps).join()
    run = tl.Run(out)
    files = {file.stem: load_state(file) for file in (out / f"checkpoints/step-{steps}").glob("*.safetensors")}
    tensors = {name: files[name] for name in ("weights", "ema0.9")} | {"adam": files["optimizers"]["main"]["state"]}
    return run.status, tensors, run.history.drop(columns="speed/examples_per_second")


def soak(folder: Path, kills: int, seed: int) -> None:
    chance, steps, began = random.Random(seed), 25 * kills + 60, time.monotonic()
    kinds = [(MOMENTS[n % 3], VICTIMS[(n + n // 3) % 3]) for n in range(kills)]
    targets = sorted(chance.randrange(1, 20 * kills) for _ in kinds)
    torn = sum(kill_once(folder / "killed", steps, targets[n], *kind, chance) for n, kind in enumerate(kinds))
    killed, unbroken = (outcome(folder / name, steps) for name in ("killed", "unbroken"))
    torch.testing.assert_close(killed[1], unbroken[1], rtol=0, atol=0)
    if not killed[0] == unbroken[0] == "finished" or not killed[2].equals(unbroken[2]):
        sys.exit("The histories differ.")
    for (moment, victim), count in sorted(Counter(kinds).items()):
        print(f"{count:4} kills of the {victim} while {moment}")
    print(f"{torn} of {kills} kills left a checkpoint half written. It took {time.monotonic() - began:.0f} s.")
    print(f"After {steps} steps the weights, averages, optimiser and history equal an unbroken run's, bit for bit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # this process forks
    tl.fit  # noqa: B018  # imported once, here, for all callers
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), **vars(parser.parse_args()))
