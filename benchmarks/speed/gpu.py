"""Each paper preset on a GPU, beside a plain eager loop in float32."""

import gc
import subprocess
import threading
from collections.abc import Callable
from importlib import import_module
from statistics import mean

import torch
from timing import DEVICE, Clock, fit_step, interleaved, quiet, show, skip

import trainlab as tl
from trainlab.engine.base.processes import Group
from trainlab.engine.contract.recipe import Progress, at, begin_training
from trainlab.engine.data.loading import to_device
from trainlab.engine.session.fit import trial_job
from trainlab.engine.train.optimizers import phases_of

# The networks are the papers'. The data is embedded, and frozen parts that need a download are stood in for.
PAPERS = {
    "segmentation": (8, {}),
    "text": (32, {"tokenizer": "openai-community/gpt2"}),
    "speech": (32, {}),
    "image": (16, {"embedder": "random", "autoencoder": "fitted", "latent_scale": None, "synthetic_pairs": 64}),
    "portrait": (2, {"stage": "full", "identity": "random", "perceptual": "random", "perceptual_layers": None}),
}


def plain_step(setup: tl.Experiment, size: int, steps: int) -> float:
    recipe, clock = setup.recipe.to(DEVICE), Clock(steps, warm=3)
    begin_training(recipe)
    phases, job = phases_of(recipe, 1e-6).values(), trial_job(recipe, setup.train, steps=clock.total, batch_size=size)
    owned = [
        [p for group in phase.optimizer.param_groups for p in group["params"] if p.requires_grad] for phase in phases
    ]
    optimizers = [torch.optim.AdamW(parameters, 1e-6) for parameters in owned]
    for loaded in job.batches(1, Group(DEVICE)):
        batch = to_device(loaded.microbatches[0].data, DEVICE)
        with at(Progress(loaded.step, clock.total, 0, size)):
            for phase, parameters, optimizer in zip(phases, owned, optimizers, strict=True):
                (loss := (phase.loss or recipe.loss)(batch).value).backward(inputs=parameters)
                optimizer.step()
                optimizer.zero_grad()
                loss.item()
        clock.tick()
    return clock.per_step


def observed(measure: Callable[[], float], notes: list[str]) -> float:
    """`measure()`, with a note of the peak memory and of the utilisation while the GPU was at work."""
    if DEVICE.type != "cuda":
        return measure()
    readings, done = list[int](), threading.Event()

    def read() -> None:
        words = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        while not done.wait(0.2):
            readings.append(max(map(int, subprocess.check_output(words).split())))

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=read, daemon=True).start()
    try:
        return measure()
    finally:
        done.set()
        busy = mean([reading for reading in readings if reading] or [0])
        notes.append(f"peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB, {busy:.0f}% busy")


def compare(name: str, preset: str, steps: int, **fast: object) -> None:
    (size, changes), notes = PAPERS[name], list[str]()
    with quiet():
        setup = import_module(f"trainlab.recipes.{name}.commands").experiment(None, preset, **changes)
    type(setup.recipe).previews = tl.Recipe.previews
    given = dict(batch_size=size, micro_batch=None, ema=(), **fast)
    arms = {
        "plain": lambda: size / plain_step(setup, size, steps),
        "ours": lambda: size / observed(lambda: fit_step(setup, steps, 5, **given), notes),
    }
    found = interleaved(arms, rounds=3)
    show(
        ", ".join([f"{name} `{preset}` / plain eager", *notes[-1:]]),
        found["ours"],
        found["plain"],
        "≥ 1.5",
        "examples/s",
    )


def papers() -> None:
    if DEVICE.type != "cuda":
        return skip("the paper presets", "there is no GPU")
    for name in PAPERS:
        try:
            compare(name, "paper", 20, precision="bf16", compile=True, workers=2)
        except torch.OutOfMemoryError:
            skip(f"the {name} preset", "it does not fit")
