"""Train each recipe's demo on real data, as a user would, and compare its held-out scores with the targets.

    python benchmarks/quality.py [NAME ...]

The figures in docs/quality.md come from here. Data is read from $TRAINLAB_DATA, by default ../shared/data.
"""

import json
import math
import operator
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("TRAINLAB_DATA", ROOT.parent / "shared" / "data"))
RELATIONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}


@dataclass
class Benchmark:
    recipe: str
    data: str | None  # relative to DATA
    flags: str
    targets: list[tuple[str, str, float]]  # of a metric, metric/baseline or metric-baseline
    scoring: str = ""  # flags of eval


PLAYS = "text/tinyshakespeare.txt"
BENCHMARKS = {
    "segmentation": Benchmark(
        "segmentation", "segmentation", "--processes 2", [("ged", "<=", 0.31), ("hm_iou", ">=", 0.54)]
    ),
    "text-flex": Benchmark("text", PLAYS, "--mode flex", [("bits_per_token", "<", 4.0), ("length_w1", "<", 4)]),
    "text-mdm": Benchmark("text", PLAYS, "--mode mdm", []),
    "text-ar": Benchmark("text", PLAYS, "--mode ar", [("bits_per_token", "<", 3.0)]),
    "brackets": Benchmark("text", None, "--preset short-brackets", [("balanced", ">=", 0.35)]),
    "speech": Benchmark(
        "speech",
        "speech/digits.tsv",
        "",
        [("mel_l1/global_mean", "<=", 0.75), ("word_accuracy", ">=", 0.5), ("speaker_accuracy", ">=", 0.6)],
        scoring="--judge facebook/wav2vec2-base-960h",
    ),
    "image": Benchmark(
        "image",
        None,
        "",
        [("digit_accuracy", ">=", 0.6), ("edit_accuracy", ">=", 0.8)]
        + [("psnr-psnr_mean_of_edits", ">=", 2), ("psnr-psnr_mean_per_word", ">=", 2)],
    ),
    "portrait": Benchmark(
        "portrait",
        "portrait/orl_faces.npz",
        "",
        [("l1/copy", "<=", 0.9), ("l1/shuffled", "<", 1), ("l1_adapted/before_adapting", "<=", 0.95)],
        scoring="--adapt-steps 20",
    ),
}


def trainlab(*words: object) -> tuple[dict[str, Any], float]:
    began = time.monotonic()
    done = subprocess.run([sys.executable, "-m", "trainlab", *map(str, words), "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout), time.monotonic() - began


def measure(name: str, benchmark: Benchmark) -> bool:
    out = ROOT / "runs" / "quality" / name
    data = ["--data", DATA / benchmark.data] if benchmark.data else []
    _, training = trainlab("train", benchmark.recipe, *data, "--out", out, "--overwrite", *benchmark.flags.split())
    scores, scoring = trainlab("eval", out, *benchmark.scoring.split())
    (out / "scores.json").write_text(json.dumps(scores, indent=1))
    print(f"{name}: trained in {training:.0f} s, scored in {scoring:.0f} s; all scores in {out / 'scores.json'}")
    for metric, baseline in product(list(scores), scores["baseline"]):
        if isinstance(value := scores[metric], float) and isinstance(other := scores["baseline"][baseline], float):
            scores |= {f"{metric}/{baseline}": value / (other or math.nan), f"{metric}-{baseline}": value - other}
    met = [RELATIONS[relation](scores[metric], target) for metric, relation, target in benchmark.targets]
    for (metric, relation, target), good in zip(benchmark.targets, met, strict=True):
        print(f"  {metric} {scores[metric]:.3f}, target {relation} {target}: {'met' if good else 'MISSED'}", flush=True)
    return all(met)


if __name__ == "__main__":
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}.")
    if not DATA.is_dir():
        sys.exit(f"There is no data in {DATA}. Set TRAINLAB_DATA; docs/quality.md says what belongs there.")
    sys.exit(not all([measure(name, BENCHMARKS[name]) for name in names]))
