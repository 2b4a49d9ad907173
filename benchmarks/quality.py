"""Train each recipe on real data, as a user would, and compare its held-out scores and its time with the targets.

    python benchmarks/quality.py [NAME ...] [--seed 0] [--split test]

The figures in docs/quality.md come from here. Data is read from $TRAINLAB_DATA, by default ../shared/data.

Each demo is also trained by release 0.1, whose code is taken from the repository's history. It should reach that
release's score in half the time, and sample in half the time. All times are CPU time on one thread. Training is timed
as the whole command with an empty cache, and sampling as the recipe's own sampling method during `trainlab eval`.
"""

import argparse
import json
import math
import operator
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("TRAINLAB_DATA", ROOT.parent / "shared" / "data")).absolute()
RELEASE = "ec19bb0"
RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
Scores = dict[str, Any]
Target = tuple[str, str, float]  # of a metric, metric/baseline or metric-baseline


@dataclass
class Benchmark:
    recipe: str
    data: str | None  # relative to DATA
    flags: str
    targets: list[Target]
    scoring: str = ""  # flags of eval
    as_the_release: Target | None = None  # what counts as reaching its score
    sampling: str | None = None  # the recipe's class and the method of it that is timed


PLAYS, DIGITS, LISTENER = "text/tinyshakespeare.txt", "speech/digits.tsv", "--judge facebook/wav2vec2-base-960h"
QUARTER_HOUR = ("training", "<=", 900)
BENCHMARKS = {
    "segmentation": Benchmark(
        "segmentation",
        "segmentation",
        "",
        [("ged", "<=", 0.31), ("hm_iou", ">=", 0.54)],
        as_the_release=("ged-release", "<=", 0.01),
        sampling="Segmentation.sample",
    ),
    "text-flex": Benchmark(
        "text",
        PLAYS,
        "--mode flex",
        [("bits_per_token", "<", 4.0), ("length_w1", "<", 4)],
        scoring="--judge distilbert/distilgpt2",
        as_the_release=("bits_per_token-release", "<=", 0.03),
        sampling="TextModel.sample",
    ),
    "text-mdm": Benchmark("text", PLAYS, "--mode mdm", []),
    "text-ar": Benchmark("text", PLAYS, "--mode ar", [("bits_per_token", "<", 3.0)]),
    "text-small": Benchmark("text", PLAYS, "--preset small", [("bits_per_token", "<", 3.07), QUARTER_HOUR]),
    "brackets": Benchmark("text", None, "--preset short-brackets", [("balanced", ">=", 0.35)]),
    "speech": Benchmark(
        "speech",
        DIGITS,
        "",
        [("mel_l1/global_mean", "<=", 0.75), ("word_accuracy", ">=", 0.5), ("speaker_accuracy", ">=", 0.6)],
        scoring=LISTENER,
        as_the_release=("mel_l1-release", "<=", 0.015),
        sampling="Speech.generate",
    ),
    "speech-small": Benchmark(
        "speech", DIGITS, "--preset small", [("word_accuracy", ">=", 0.55), QUARTER_HOUR], LISTENER
    ),
    "image": Benchmark(
        "image",
        None,
        "",
        [("digit_accuracy", ">=", 0.6), ("edit_accuracy", ">=", 0.8)]
        + [("psnr-psnr_mean_of_edits", ">=", 2), ("psnr-psnr_mean_per_word", ">=", 2)],
        as_the_release=("edit_accuracy-release", ">=", -0.03),
        sampling="FlowInOne.generate",
    ),
    "portrait": Benchmark(
        "portrait",
        "portrait/orl_faces.npz",
        "",
        [("l1/copy", "<=", 0.9), ("l1/shuffled", "<", 1), ("l1_adapted/before_adapting", "<=", 0.95)],
        scoring="--adapt-steps 20",
        as_the_release=("l1-release", "<=", 0.002),
    ),
}

# The command line with a stopwatch round one method. It runs under both versions, so it uses only what both have.
WITH_STOPWATCH = """
import atexit, importlib, pathlib, runpy, sys, time
recipe, method, file = (sys.argv.pop(1) for _ in range(3))
owner, name = method.split(".")
cls, spent = getattr(importlib.import_module(f"trainlab.recipes.{recipe}.recipe"), owner), []
def timed(*arguments, untimed=getattr(cls, name), **options):
    began = time.process_time()
    result = untimed(*arguments, **options)
    spent.append(time.process_time() - began)
    return result
setattr(cls, name, timed)
atexit.register(lambda: pathlib.Path(file).write_text(str(sum(spent))))
runpy.run_module("trainlab", run_name="__main__")
"""


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train_and_score(benchmark: Benchmark, out: Path, seed: int, split: str, code: Path = ROOT) -> Scores:
    """The scores of the package in the folder `code`, with its seconds of `training` and of any `sampling`."""
    with tempfile.TemporaryDirectory() as cache:
        variables = dict(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", PYTHONPATH=str(code), TRAINLAB_CACHE=cache)

        def python(*words: object) -> Scores:
            command = [sys.executable, *map(str, words), "--json"]
            done = subprocess.run(command, cwd=code, env=os.environ | variables, stdout=subprocess.PIPE)
            return sys.exit(done.returncode) if done.returncode else json.loads(done.stdout)

        flags = [*benchmark.flags.split(), *(["--data", DATA / benchmark.data] if benchmark.data else [])]
        before, watch, start = cpu_seconds(), Path(cache, "seconds"), ["-m", "trainlab"]
        python(*start, "train", benchmark.recipe, "--out", out, "--overwrite", "--seed", seed, *flags)
        times = {"training": cpu_seconds() - before}
        if benchmark.sampling:
            start = ["-c", WITH_STOPWATCH, benchmark.recipe, benchmark.sampling, str(watch)]
        scores = python(*start, "eval", out, "--split", split, *benchmark.scoring.split())
        scores |= times | ({"sampling": float(watch.read_text())} if benchmark.sampling else {})
    (out / "scores.json").write_text(json.dumps(scores, indent=1))
    return scores


def by_the_release(benchmark: Benchmark, out: Path, seed: int, split: str) -> Scores:
    with tempfile.TemporaryDirectory() as code:
        archive = subprocess.run(["git", "archive", RELEASE, "trainlab"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
        return train_and_score(benchmark, out, seed, split, Path(code))


def meets(scores: Scores, released: Scores, targets: Sequence[Target]) -> bool:
    figures = {metric: value for metric, value in scores.items() if isinstance(value, float)}
    for metric, value in figures.items():
        print(f"  {metric} {value:.4g}" + (f" (release: {released[metric]:.4g})" if metric in released else ""))
    for (metric, value), baseline in product(list(figures.items()), [*scores["baseline"], "release"]):
        if isinstance(other := released.get(metric) if baseline == "release" else scores["baseline"][baseline], float):
            figures |= {f"{metric}/{baseline}": value / (other or math.nan), f"{metric}-{baseline}": value - other}
    met = [RELATIONS[relation](figures[metric], target) for metric, relation, target in targets]
    for (metric, relation, target), good in zip(targets, met, strict=True):
        print(f"  {'met' if good else 'MISSED'}: {metric} {figures[metric]:.3f} {relation} {target}", flush=True)
    return all(met)


def measure(name: str, seed: int, split: str) -> bool:
    benchmark, out = BENCHMARKS[name], ROOT / "runs" / "quality" / name
    scores, released, targets = train_and_score(benchmark, out, seed, split), {}, list(benchmark.targets)
    if benchmark.as_the_release:
        released = by_the_release(benchmark, out.with_name(f"{name}-0.1"), seed, split)
        targets += [benchmark.as_the_release, ("training/release", "<=", 0.5)]
        targets += [("sampling/release", "<=", 0.5)] if benchmark.sampling else []
    print(f"{name}: all scores are in {out / 'scores.json'}")
    return meets(scores, released, targets)


def require_data() -> None:
    if not DATA.is_dir():
        sys.exit(f"There is no data in {DATA}. Set TRAINLAB_DATA; docs/quality.md says what belongs there.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    given = parser.parse_args()
    if unknown := set(given.names) - BENCHMARKS.keys():
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}.")
    require_data()
    sys.exit(not all([measure(name, given.seed, given.split) for name in given.names or BENCHMARKS]))
