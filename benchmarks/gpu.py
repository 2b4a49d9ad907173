"""Test trainlab on a GPU, then time each paper preset beside a plain eager loop.

    python benchmarks/gpu.py --quick

It runs from a checkout, with no installation, network or Jupyter, and extends its report after every result. Each test
and each timing has a process of its own and a share of the time, so a crash or a hang costs one line of the report.
"""

import argparse
import json
import os
import platform
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TARGET = 1.5
PRECISION, LOG_EVERY, WARM_UP = "bf16", 10, 3

# The examples in a step, and what stands in for the frozen parts that would need a download.
PAPERS: dict[str, tuple[int, dict[str, Any]]] = {
    "segmentation": (8, {}),
    "text": (16, {"tokenizer": "characters"}),
    "speech": (32, {}),
    # The authors' lines need OpenCV, which a bare GPU image may lack.
    "portrait": (
        2,
        dict(stage="full", identity="random", perceptual="random", perceptual_layers=None, line_style="pillow"),
    ),
    # This autoencoder shrinks by 4 and the paper's by 8, so at 128 pixels the networks have the paper's sizes.
    "image": (16, dict(embedder="random", autoencoder="fitted", latent_scale=None, image_size=128, synthetic_pairs=64)),
}
SHARES = {"image": 2}  # of the time; it is slow to build


# One recipe, in a process of its own. Each result is printed as a line of JSON as soon as it is known.


class Timed(Exception):
    """The measurement is complete, so the loop need not go on to save anything."""


class Meter:
    """Call `tick` after every step. It raises `Timed` once the steps after the warm-up have taken `seconds`."""

    def __init__(self, seconds: float, size: int) -> None:
        self.seconds, self.size, self.steps, self.readings = seconds, size, 0, list[int]()
        self.over = threading.Event()

    def _read_utilisation(self) -> None:
        words = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        while shutil.which(words[0]) and not self.over.wait(0.2):
            with suppress(subprocess.CalledProcessError, ValueError):
                self.readings.append(max(map(int, subprocess.check_output(words).split())))

    def tick(self) -> None:
        import torch

        self.steps += 1
        if self.steps == WARM_UP:
            for thread in threading.enumerate():  # `fit` sets aside the memory for checkpoints once, at its start
                if thread.name.endswith("(_persist)"):
                    thread.join()
            torch.cuda.synchronize()
            threading.Thread(target=self._read_utilisation, daemon=True).start()
            self.began = time.perf_counter()
        elif self.steps > WARM_UP + 1 and time.perf_counter() - self.began > self.seconds:
            torch.cuda.synchronize()
            speed = (self.steps - WARM_UP) * self.size / (time.perf_counter() - self.began)
            self.over.set()
            busy = statistics.mean(self.readings) if self.readings else None
            raise Timed({"speed": speed, "peak": torch.cuda.max_memory_allocated(), "busy": busy})


def many_characters(folder: str) -> Path:
    """A text with as many kinds of character as GPT-2 has tokens, in documents of 1,000."""
    alphabet = [chr(code) for code in (*range(0x4E00, 0x9FA0), *range(0x20000, 0x2A6D0))][:50_257]
    documents = ("".join(alphabet[(1000 * n + k) % len(alphabet)] for k in range(1000)) for n in range(600))
    (file := Path(folder, "text.jsonl")).write_text("".join(json.dumps({"text": one}) + "\n" for one in documents))
    return file


def plain_loop(setup: Any, size: int, meter: Meter) -> None:
    """It has what `fit` has: the same batches from as many workers, autocast, clipping and the recipe's optimisers."""
    import torch

    from trainlab.engine.base.processes import Group
    from trainlab.engine.contract.recipe import Progress, as_loss, at, begin_training
    from trainlab.engine.data.loading import to_device
    from trainlab.engine.session.fit import trial_job
    from trainlab.engine.train.optimizers import phases_of

    device, clip = torch.device("cuda", 0), setup.settings.get("clip")
    job = trial_job(setup.recipe, setup.train, steps=10**5, batch_size=size, workers=setup.settings.get("workers", 0))
    begin_training(recipe := setup.recipe.to(device))
    phases = phases_of(recipe, 1e-6).values()
    batches = job.batches(1, Group(device))
    try:
        for loaded in batches:
            batch = to_device(loaded.microbatches[0].data, device)
            with at(Progress(loaded.step, 10**5, 0, size)):
                for phase in (phase for phase in phases if loaded.step % phase.every == 0):
                    groups = [group for optimizer in phase.optimizers for group in optimizer.param_groups]
                    trained = [p for group in groups for p in group["params"] if p.requires_grad]
                    with torch.autocast("cuda", torch.bfloat16):
                        loss = as_loss((phase.loss or recipe.loss)(batch), size)[0].value
                    loss.backward(inputs=trained)
                    if phase.clip or clip:
                        torch.nn.utils.clip_grad_norm_(trained, phase.clip or clip)
                    for optimizer in phase.optimizers:
                        optimizer.step()
                        optimizer.zero_grad()
            if loaded.step % LOG_EVERY == 0:
                loss.item()
            meter.tick()
    finally:
        batches.close()


def with_fit(setup: Any, size: int, meter: Meter, compile: bool) -> None:
    import trainlab as tl

    class Tick(tl.Callback):
        def after_step(self, training: tl.Training) -> None:
            meter.tick()

    never = dict.fromkeys(["valid_every", "sample_every", "save_every"], 10**9)
    same = dict(batch_size=size, micro_batch=None, lr=1e-6, ema=(), precision=PRECISION, log_every=LOG_EVERY)
    with tempfile.TemporaryDirectory() as out:
        given = dict(out=out, steps=10**5, monitor="valid/loss", callbacks=[Tick()], compile=compile)
        tl.Experiment(setup.recipe, setup.train, None, setup.settings).fit(**given | same | never)


def time_recipe(name: str, preset: str, seconds: float, simulated: bool) -> None:
    if simulated:
        import_module("simulated").install()
    import torch

    from trainlab.engine.base.devices import release_memory

    size, changes = PAPERS[name]
    size = min(size, 2) if simulated else size
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRAINLAB_CACHE"] = folder
        data = many_characters(folder) if name == "text" else None
        setup = import_module(f"trainlab.recipes.{name}.commands").experiment(data, preset, **changes)
        for loop in ["plain", "fit"] + ["fit, compiled"] * (not simulated):  # the simulated device has no compiler
            if not simulated:
                torch.cuda.reset_peak_memory_stats()
            try:
                meter = Meter(seconds, size)
                plain_loop(setup, size, meter) if loop == "plain" else with_fit(setup, size, meter, loop != "fit")
            except Timed as timed:
                result = timed.args[0]
            except torch.OutOfMemoryError:
                result = {"trouble": "it does not fit"}
            print(f"\nRESULT {json.dumps({'loop': loop, 'size': size, **result})}", flush=True)
            setup.recipe.zero_grad()
            release_memory()


# The report.


class Session:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.began, self.is_sound = options, time.monotonic(), True
        paths = [str(ROOT), str(ROOT / "tests")]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
        self.environment |= {"TRAINLAB_SIMULATE": "1"} if options.simulated else {}
        self.troubles: list[tuple[str, str]] = []
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text("")

    def seconds_left(self) -> float:
        return self.began + self.options.seconds - time.monotonic()

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.options.out.open("a") as file:
            file.write(text + "\n")

    def run(self, words: list[str], seconds: float) -> tuple[int | None, str]:
        """The exit status, which is None if the time ran out, and all that was printed."""
        if seconds < 1:
            return None, ""
        with tempfile.TemporaryFile() as log:
            given: dict[str, Any] = dict(cwd=ROOT, env=self.environment, stdout=log, stderr=log, start_new_session=True)
            process, status = subprocess.Popen([sys.executable, *words], **given), None
            try:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(seconds)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            return status, log.read().decode(errors="replace")

    def note_failure(self, what: str, printed: str) -> str:
        self.is_sound = False
        self.troubles.append((what, printed[-3000:]))
        return "**failed**"

    def describe_machine(self) -> None:
        start = "import simulated; simulated.install(); " * self.options.simulated
        code = "import torch; print('\\nPyTorch', torch.__version__, 'on', torch.cuda.device_count(), '×', "
        status, printed = self.run(["-c", start + code + "torch.cuda.get_device_name())"], 60)
        if status != 0:
            sys.exit(f"PyTorch finds no GPU here. --simulated rehearses without one.\n\n{printed[-500:]}")
        self.write(f"# trainlab on a GPU\n\n{printed.splitlines()[-1]}, with Python {platform.python_version()}.")
        if self.options.simulated:
            self.write("\n**A rehearsal on a CPU. Its figures say nothing about any GPU.**")

    def test(self, seconds: float) -> None:
        deadline, pytest = time.monotonic() + seconds, ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
        status, printed = self.run([*pytest, "--collect-only", "tests/test_gpu.py"], seconds)
        self.write("\n| Test | Result | Seconds |\n|---|---|---|")
        if status != 0:
            return self.write(f"| finding the tests | {self.note_failure('Finding the tests', printed)} | |")

        def run_one(test: str) -> None:
            began, name = time.monotonic(), test.partition("[")[2].rstrip("]")
            status, printed = self.run([*pytest, test], deadline - began)
            if status == 0:
                skipped = re.search(r"^SKIPPED .*?:\d+: (.*)", printed, re.MULTILINE)
                result = f"skipped: {skipped[1]}" if skipped else "passed"
            elif status is None:
                result, self.is_sound = "**out of time**", False
            else:
                result = self.note_failure(name, printed)
            self.write(f"| {name} | {result} | {time.monotonic() - began:.0f} |")

        tests = [line for line in printed.splitlines() if "::" in line]
        greedy = [test for test in tests if "out of memory" in test or "image preset" in test]  # they fill the GPU
        with ThreadPoolExecutor(max(1, min(8, (os.cpu_count() or 1) // 2))) as pool:
            list(pool.map(run_one, [test for test in tests if test not in greedy]))
        for test in greedy:
            run_one(test)

    def time_presets(self) -> None:
        options = self.options
        self.write(f"\nThe `{options.preset}` presets in {PRECISION}. The target is {TARGET} times the plain loop.\n")
        self.write("| Recipe | Loop | Batch | Examples/s | × plain | Peak GB | Busy |\n|---|---|---|---|---|---|---|")
        for done, name in enumerate(options.recipes):
            share = (
                self.seconds_left() * SHARES.get(name, 1) / sum(SHARES.get(one, 1) for one in options.recipes[done:])
            )
            status, printed = self.run([__file__, *sys.argv[1:], "--child", name], share)
            results = [json.loads(line[7:]) for line in printed.splitlines() if line.startswith("RESULT ")]
            for result in results:
                self.write(f"| {name} | {result['loop']} | {result['size']} | {figures(result, results[0])} |")
            if status != 0:
                what = f"**out of time** after {share:.0f} s" if status is None else self.note_failure(name, printed)
                self.write(f"| {name} | the rest | | {what} | | | |")

    def finish(self) -> None:
        for what, printed in self.troubles:
            self.write(f"\n## {what}\n\n```\n{printed.strip()}\n```")
        self.write(f"\nIt took {time.monotonic() - self.began:.0f} s.")


def figures(result: dict[str, Any], plain: dict[str, Any]) -> str:
    if "trouble" in result:
        return f"{result['trouble']} | | |"
    ratio = f"{result['speed'] / plain['speed']:.2f}" if "speed" in plain else ""
    busy = "" if result["busy"] is None else f"{result['busy']:.0f}%"
    return f"{result['speed']:.3g} | {ratio} | {result['peak'] / 1e9:.1f} | {busy}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipes", nargs="*", default=list(PAPERS), help="by default all five")
    parser.add_argument("--quick", action="store_true", help="end within eight minutes, whatever is left undone")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report.md"), help="the report")
    parser.add_argument("--no-tests", action="store_true", help="only time the presets")
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--simulated", action="store_true", help="rehearse on the device of tests/simulated.py")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.recipes) - PAPERS.keys():
        parser.error(f"{', '.join(unknown)} is no recipe. Choose from: {', '.join(PAPERS)}.")
    if options.child:
        time_recipe(options.child, options.preset, 3 if options.quick else 20, options.simulated)
        return 0
    options.seconds = 465 if options.quick else 3600
    session = Session(options)
    session.describe_machine()
    if not options.no_tests:
        session.test(session.seconds_left() / 4)
    session.time_presets()
    session.finish()
    return 0 if session.is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
