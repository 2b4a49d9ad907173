"""Does the portrait recipe's meta stage adapt faster than its full stage?

    python benchmarks/adaptation.py [RUN] [--runs 3]

RUN is a staged run on the ORL faces; by default that of `make quality`. Three starts are compared: Full, Meta, and Full
trained on for as many updates as Meta's inner loops made. The last two are trained afresh for each of `--runs` seeds.
Each start's rate is chosen on the validation people, and its errors are those of the test people's unused frames.
"""

import argparse
from pathlib import Path

import numpy as np

import trainlab as tl
from trainlab.recipes.portrait.commands import experiment
from trainlab.recipes.portrait.identities import gallery_for
from trainlab.recipes.portrait.people import read_people
from trainlab.recipes.portrait.scoring import adaptation_curves

STEPS = [0, 2, 5, 10, 20]
RATES = [5e-4, 1e-3, 2e-3]


def starts(run: tl.Run, runs: int) -> dict[str, list[tl.Run]]:
    full, data, config = tl.Run(run.path / "stages" / "full"), run.directory.record()["data"], run.load().config
    quiet = dict(sample_every=10**6, valid_every=10**6)
    updates = run.step * run.settings["batch_size"] * config.inner_steps
    longer = dict(steps=updates, batch_size=config.inner_batch, lr=config.inner_lr)

    def trained(stage: str, seed: int, **settings: float) -> tl.Run:
        setup = experiment(data, seed=seed, init_from=full.path, stage=stage, adversarial_weight=0)
        return setup.fit(out=run.path.with_name(f"{run.path.name}-{stage}-{seed}"), **quiet, **settings)

    return {
        "Full": [full],
        "Meta": [run, *(trained("meta", seed) for seed in range(1, runs))],
        "Full, longer": [trained("full", seed, **longer) for seed in range(runs)],
    }


def curves(run: tl.Run, split: str, steps: list[int], lr: float) -> np.ndarray:
    model = run.load()
    model.fights = False  # every start adapts on the same loss
    people = read_people(run.directory.record()["data"], model.generator.topology).split(split)
    return adaptation_curves(model, gallery_for(model, people), steps, lr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", nargs="?", default=Path(__file__).resolve().parents[1] / "runs" / "quality" / "portrait")
    parser.add_argument("--runs", type=int, default=3)
    arguments, table = parser.parse_args(), {}
    for name, group in starts(tl.Run(arguments.run), arguments.runs).items():
        lr = min(RATES, key=lambda lr: curves(group[0], "val", [5], lr).mean())  # noqa: B023
        table[name] = np.mean([curves(run, "test", STEPS, lr) for run in group], axis=0)
        print(f"{name}, lr {lr}: L1 at steps {STEPS} is {table[name].mean(axis=0).round(4).tolist()}", flush=True)
    lowest = np.argmin([errors[:, STEPS.index(5)] for errors in table.values()], axis=0)
    print(
        f"Lowest at 5 steps, of {len(lowest)} people:", {name: int((lowest == n).sum()) for n, name in enumerate(table)}
    )
