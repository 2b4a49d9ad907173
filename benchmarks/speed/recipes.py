"""Each recipe's step beside the least that it could cost, and beside the plain way of doing it."""

import copy
import resource
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from timing import DEVICE, RARELY, Clock, fit_step, in_a_fresh_process, interleaved, quiet, real, seconds, show, skip
from torch import Tensor

import trainlab as tl
from trainlab.engine.data import Loader, Part, indices_of, to_device
from trainlab.engine.phases import phases_of
from trainlab.engine.recipe import Progress, at, begin_training
from trainlab.engine.seeds import seed_all

DEMOS = {
    "segmentation": ("segmentation", {}),
    "text": ("text/tinyshakespeare.txt", {}),
    "speech": ("speech/digits.tsv", {}),
    "image": ("none", {"embedded_pairs": 400}),
    "portrait": ("portrait/orl_faces.npz", {"stage": "full"}),
}


@cache
def demo(name: str, **changes: Any) -> tl.Experiment:
    with quiet():
        experiment = import_module(f"trainlab.recipes.{name}.commands").experiment
        setup = experiment(real(DEMOS[name][0]), **DEMOS[name][1] | changes)
    setup.recipe.previews = lambda batch: {}
    return setup


def bare_step(setup: tl.Experiment, steps: int, warm: int = 3) -> float:
    """Forward, backward, clipping and update, on the batches and with the noise that `fit` would have."""
    recipe, size, clock = setup.recipe.to(DEVICE), setup.settings["batch_size"], Clock(steps, warm)
    parts = [Part("train", n, 0, indices_of(setup.train, 0, n, size)) for n in range(1, clock.total + 1)]
    batches = [to_device(batch, DEVICE) for batch in Loader(setup.train, recipe.collate, 0).batches(parts)]
    begin_training(recipe)
    phases = phases_of(recipe, 1e-5).values()
    owned = [
        [p for group in phase.optimizer.param_groups for p in group["params"] if p.requires_grad] for phase in phases
    ]
    for step, batch in enumerate(batches, start=1):
        with at(Progress(step, clock.total, 0, size)):
            for turn, (phase, parameters) in enumerate(zip(phases, owned, strict=True)):
                seed_all(0, "loss", turn, step, 0)
                (phase.loss or recipe.loss)(batch).value.backward(inputs=parameters)
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                phase.optimizer.step()
                phase.optimizer.zero_grad()
            with torch.no_grad():
                recipe.after_step([])
        clock.tick()
    return clock.per_step


def steps() -> None:
    for name in DEMOS:
        setup = demo(name)
        count = max(10, round(1 / bare_step(setup, 5)))
        found = interleaved({"fit": partial(fit_step, setup, count), "bare": partial(bare_step, setup, count)}, 7)
        show(f"The {name} demo's step / its arithmetic alone", found["fit"], found["bare"], "≤ 1.05")


def two_processes() -> None:
    if torch.cuda.device_count() == 1:
        return skip("two processes", "there is one GPU")
    setup = demo("segmentation")

    def speed(processes: int, batch_size: int = 16) -> float:
        with tempfile.TemporaryDirectory() as out:
            given = dict(out=out, steps=120, log_every=20, processes=processes, batch_size=batch_size, wait=False)
            run = tl.Experiment(copy.deepcopy(setup.recipe), setup.train, None, setup.settings).fit(**given | RARELY)
            return run.wait().history["speed/examples_per_second"].iloc[1:].median()

    def apart() -> float:
        with ThreadPoolExecutor() as pool:
            return sum(pool.map(speed, (1, 1)))

    with quiet():
        found = interleaved(
            {"one": partial(speed, 1), "two": partial(speed, 2), "wide": partial(speed, 2, 32), "apart": apart}, 3
        )
    show("Segmentation on two processes / on one", found["two"], found["one"], "≥ 1.7", "examples/s")
    show("… with 16 examples for each", found["wide"], found["one"], "≥ 1.7", "examples/s")
    show("… two runs that never talk, the machine's limit", found["apart"], found["one"], "", "examples/s")


def text_step(plain: bool) -> tuple[float, float]:
    """Seconds, and the megabytes that the model and its training take at their peak."""
    torch.set_num_threads(1)
    setup = demo("text", tokenizer="openai-community/gpt2")
    net, longest = setup.recipe.net, int(setup.recipe.length_counts.nonzero().max()) + 1

    def everywhere(hidden: Any, where: Tensor, classes: int) -> Tensor:
        x = hidden.layout.padded(net.norm(hidden.x, hidden.time, hidden.layout.rows))
        x, where = F.pad(x, (0, 0, 0, longest - x.shape[1])), F.pad(where, (0, longest - where.shape[1]))
        return net.projection(x)[where][:, :classes]

    if plain:
        net.logits = everywhere
    torch.optim.SGD(net.parameters())  # what an optimiser imports is no part of the step
    before = psutil.Process().memory_info().rss - sum(p.nbytes for p in net.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    time = bare_step(setup, 8)
    peak = torch.cuda.max_memory_allocated() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time, peak / 1e6


def text() -> None:
    found = interleaved(
        {name: partial(in_a_fresh_process, text_step, name == "plain") for name in ("ours", "plain")}, 3
    )
    ours, plain = (list(zip(*found[name], strict=True)) for name in ("ours", "plain"))
    show("Text with GPT-2's vocabulary: logits everywhere / ours", plain[0], ours[0], "≥ 3")
    show("… peak memory, ours / theirs", ours[1], plain[1], "≤ 0.5", "MB")


def sampling() -> None:
    setup = demo("segmentation")
    recipe, image = setup.recipe.to(DEVICE).eval(), setup.valid[0]["image"][None].to(DEVICE)
    arms = {"single": lambda: [recipe.sample(image, 1) for _ in range(16)], "ours": lambda: recipe.sample(image, 16)}
    found = interleaved({name: partial(seconds, arm) for name, arm in arms.items()}, rounds=9)
    show("Sixteen masks: one chain at a time / ours", found["single"], found["ours"], "≥ 3")


def speech() -> None:
    from trainlab.recipes.speech.audio import decode, resample, with_loudness

    if not (archive := real("speech/digits.zip")):
        return skip("speech on real clips", "there is no real data")
    setup = demo("speech")
    config, examples = setup.recipe.config, copy.copy(setup.train.data)
    with zipfile.ZipFile(archive) as files:
        recordings = {Path(name).stem: files.read(name) for name in files.namelist()}

    def mel(clip: int) -> Tensor:
        wave = resample(*decode(recordings[Path(examples.clips.notes(clip).name).stem]), config.rate)
        return config.mels(torch.from_numpy(with_loudness(wave, config.loudness)))

    examples.clips = copy.copy(examples.clips)
    examples.clips.mel = mel
    plain = tl.Experiment(setup.recipe, examples, None, setup.settings)
    found = interleaved({"plain": partial(fit_step, plain, 16), "ours": partial(fit_step, setup, 16, 16)}, rounds=5)
    show("Speech: mels per item, random batches / ours", found["plain"], found["ours"], "≥ 2")


def image() -> None:
    larger = dict(embedder="facebook/dinov2-small", embedder_size=112, embedder_layer=None, embedded_pairs=100)
    for what, changes, count in (("Image: frozen models every step / ours", {}, 8), ("… with DINOv2-small", larger, 2)):
        setups = {name: demo("image", cache=name == "ours", **changes) for name in ("plain", "ours")}
        found = interleaved({name: partial(fit_step, setup, count, 1) for name, setup in setups.items()}, rounds=3)
        show(what, found["plain"], found["ours"], "≥ 3")
