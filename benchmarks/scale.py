"""What large inputs cost: a text's memory, a long manifest's opening, and a long run's dashboard.

    python benchmarks/scale.py

Everything is generated in a temporary folder. The figures in docs/quality.md come from here.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import trainlab as tl
from trainlab.engine.previews import save_previews
from trainlab.lab.dashboard import Dashboard
from trainlab.recipes.speech.manifests import Manifest
from trainlab.recipes.text.embedded import python_lines


def text_memory(folder: Path) -> None:
    lines = "".join(line[:64] + "\n" for line in python_lines()).encode()
    for megabytes in (10, 100):
        with (file := folder / f"{megabytes}.txt").open("wb") as text:
            text.writelines([lines] * round(megabytes * 1e6 / len(lines)))
        words = ["train", "text", "--data", file, "--steps", "20", "--out", folder / file.stem]
        environment = os.environ | {"TRAINLAB_CACHE": str(folder / "cache")}
        training = subprocess.Popen(
            [sys.executable, "-m", "trainlab", *words], stdout=subprocess.DEVNULL, env=environment
        )
        _, status, usage = os.wait4(training.pid, 0)
        if status:
            sys.exit("Training failed.")
        print(
            f"{megabytes} MB of text, tokenised and trained on: peak memory {usage.ru_maxrss / 1024:.0f} MB", flush=True
        )


def manifest_opening(folder: Path) -> None:
    with (folder / "list.txt").open("w") as file:
        file.writelines(f"en|clips/{n}.wav|some words|{'1234 ' * 100}\n" for n in range(1_000_000))
    began = time.monotonic()
    manifest = Manifest(folder / "list.txt")
    print(f"A manifest of {len(manifest):,} rows is indexed in {time.monotonic() - began:.1f} s", flush=True)


class Mean(tl.Recipe):
    def __init__(self) -> None:
        super().__init__()
        self.mean = torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return (batch - self.mean).square().mean()


def dashboard_delay(folder: Path) -> None:
    run = tl.fit(Mean(), torch.ones(4), out=folder / "run", steps=1)

    def log(steps: range) -> None:
        rows = ({"step": n, "train/loss": n**-0.5, "train/lr": 1e-3, "train/grad_norm": 1 + n % 7} for n in steps)
        with run.directory.metrics_file.open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    log(range(2, 1_000_001))
    for step in range(1000, 1_000_001, 1000):
        save_previews({"picture": tl.Image(torch.rand(32, 32))}, run.directory.media / f"step-{step}")
    view = Dashboard(tl.Run(run.path), live=False)

    def redraw() -> None:
        log(range(1_000_001, 1_000_101))
        view.smoothing.value = 0.3

    for name, action in {
        "opens": view.refresh,
        "redraws": redraw,
        "shows a preview": lambda: view.slider.set_trait("value", 9),
    }.items():
        began = time.monotonic()
        action()
        print(f"With a million rows and a thousand previews the dashboard {name} in {time.monotonic() - began:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (text_memory, manifest_opening, dashboard_delay):
            measure(Path(scratch))
